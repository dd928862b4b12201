"""The report as one self-contained HTML page."""

from yolosurgery.report.document import conversion_page, verification_page, write_page

__all__ = ["conversion_page", "verification_page", "write_page"]
