from ...redaction import harmless

__all__ = ["harmless"]
