"""The older name of `hub.load_state_dict_from_url`, and the progress bar of downloads."""

from tqdm import tqdm

from jitloom.torch.hub import load_state_dict_from_url as load_url

__all__ = ["load_url", "tqdm"]
