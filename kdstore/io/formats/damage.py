"""Reports what a format's library raises at a broken file."""

from collections.abc import Iterator
from contextlib import contextmanager

from kdstore.errors import InputError, KDStoreError


@contextmanager
def damage_reported(kind: str) -> Iterator[None]:
    """Wrap calls into a format's library, which raise all manner of things at a broken file."""
    try:
        yield
    except KDStoreError, MemoryError:
        raise
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # from Rust, and no Exception
        if not (is_panic or isinstance(error, Exception)) or getattr(error, "errno", None):
            raise
        detail = ascii(" ".join(str(error).split())[:160] or type(error).__name__)[1:-1]
        raise InputError(f"not a {kind} file, or damaged or cut short ({detail}); get a fresh copy") from error
