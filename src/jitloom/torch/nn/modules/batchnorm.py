"""Batch and instance normalisation: the layers that can keep running statistics."""

from __future__ import annotations

from typing import Any, ClassVar

from jitloom import torch
from jitloom._engine.ir.collective import Ranks
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._groups import is_initialized, resolve_group
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules.lazy import LazyModuleMixin
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.normalization import add_affine, reset_affine


class _NormBase(Module):
    _version = 2
    _ranks: ClassVar[tuple[int, ...]] = ()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        add_affine(self, (num_features,), affine, bias, device, dtype)
        for name, shape, kind in (
            ("running_mean", (num_features,), dtype),
            ("running_var", (num_features,), dtype),
            ("num_batches_tracked", (), torch.int64),
        ):
            empty = torch.empty(shape, device=device, dtype=kind) if track_running_stats else None
            self.register_buffer(name, empty)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        reset_affine(self)

    def _check_input_dim(self, input: Tensor) -> None:
        if self._ranks and input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} expects {' or '.join(map(str, self._ranks))} axes, "
                f"but the input has shape {list(input.shape)}."
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *rest: Any,
        **named: Any,
    ) -> None:
        if local_metadata.get("version", 1) < 2 and self.track_running_stats:
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_NormBase):
    """With `momentum=None`, the running statistics weigh all batches alike."""

    def _spanned_ranks(self) -> Ranks | None:
        return None

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and (count := self.num_batches_tracked) is not None:
            count.add_(1)
            momentum = 1 / count.double() if momentum is None else momentum
        options = self.training or mean is None, 0.0 if momentum is None else momentum, self.eps
        state = mean, variance, self.weight, self.bias
        return functional.batch_norm(input, *state, *options, _ranks=self._spanned_ranks())


class BatchNorm1d(_BatchNorm):
    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """In training, its statistics are those of all ranks' batches together."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if process_group is not None:
            resolve_group(process_group)
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device, dtype, bias=bias)
        self.process_group = process_group

    def _spanned_ranks(self) -> Ranks | None:
        if not (self.training and is_initialized()):
            return None
        group = resolve_group(self.process_group)
        return group._ranks if group.size() > 1 else None

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """`module`, with this class in place of each batch norm and holding its tensors."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *settings, process_group).train(module.training)
            converted._parameters.update(module._parameters)
            converted._buffers.update(module._buffers)
        for name, child in module.named_children():
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted


class _LazyNormBase(LazyModuleMixin):
    """Takes `num_features` from its first input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        self._defer()

    def initialize_parameters(self, input: Tensor) -> None:
        self.num_features = input.shape[1]
        self._materialize((self.num_features,))


class LazyBatchNorm1d(_LazyNormBase, BatchNorm1d):
    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNormBase, BatchNorm2d):
    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNormBase, BatchNorm3d):
    cls_to_become = BatchNorm3d


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_unbatched = input.ndim in self._ranks[:1]
        state = self.running_mean, self.running_var, self.weight, self.bias
        options = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        output = functional.instance_norm(input[None] if is_unbatched else input, *state, *options)
        return output[0] if is_unbatched else output


class InstanceNorm1d(_InstanceNorm):
    _ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    _ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    _ranks = 4, 5


publish_module(globals())
