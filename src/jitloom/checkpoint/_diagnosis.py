"""What a file is, when it is not a checkpoint."""

from __future__ import annotations

from jitloom.checkpoint._errors import CheckpointError, brief, truncated

HEAD_BYTES = 1024
_AGAIN = "Download it again, from the link to the file itself."
_UNPACK = "Unpack it first."
_SIGNATURES = {
    b"\x1f\x8b": ("compressed with gzip", _UNPACK),
    b"BZh": ("compressed with bzip2", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"7z\xbc\xaf": ("a 7-Zip archive", _UNPACK),
    b"Rar!": ("a RAR archive", _UNPACK),
    b"GGUF": ("a GGUF file, a format that is not supported", ""),
    b"\x89HDF": ("an HDF5 file, a format that is not supported", ""),
    b"version https://git-lfs": ("a Git LFS pointer, not the file itself", "Run `git lfs pull`."),
    b"/annex/objects/": ("a git-annex pointer, not the file itself", "Run `git annex get`."),
}


def text_start(head: bytes) -> bytes:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()


def refuse_known_strangers(head: bytes) -> None:
    if not head:
        raise CheckpointError("The file is empty.", hint="A download or a save may have failed.")
    text = text_start(head)
    for signature, (what, hint) in _SIGNATURES.items():
        if text.startswith(signature):
            raise CheckpointError(f"It is {what}.", hint=hint)
    if text.startswith(b"<"):
        raise CheckpointError("It is a web page (HTML or XML), not a checkpoint.", hint=_AGAIN)
    if head[257:262] == b"ustar":
        raise CheckpointError(
            "It is a tar archive, or in the tar format of PyTorch's earliest releases.",
            hint="Unpack it, or load it with PyTorch and save it again.",
        )


def unrecognised(head: bytes) -> CheckpointError:
    if len(head) < 9:
        return truncated(f"it has only {len(head)} bytes")
    if not any(head):
        return truncated("it starts with nothing but zeros")
    start = head[:80].decode(errors="replace")
    if "".join(start.split()).isprintable() and "\ufffd" not in start[:-3]:
        return CheckpointError(f"It is text, not a checkpoint: '{brief(start)}'.", hint=_AGAIN)
    return CheckpointError(
        f"It has an unknown format, which starts with the bytes {head[:8].hex(' ')}.",
        hint="PyTorch, safetensors, Jittor and NumPy files can be read.",
    )
