"""What the compiler made of a kernel, for people: a summary in text, and a page of pictures."""

from ckdsl.explain.explanation import Explanation
from ckdsl.explain.page import to_html
from ckdsl.explain.summary import to_summary

__all__ = ["Explanation", "to_html", "to_summary"]
