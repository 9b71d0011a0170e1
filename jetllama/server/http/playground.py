"""The page at `/`."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse, Response


@cache
def _page_and_policy() -> tuple[str, str]:
    """The policy lets the page run its own script and style, and talk to this server alone."""
    html = (files("jetllama.server.http") / "playground.html").read_text(encoding="utf-8")
    sources = []
    for tag in ("script", "style"):
        (inline,) = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()
        sources.append(f"{tag}-src 'sha256-{digest}'")
    fixed = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    return html, "; ".join([fixed, *sources])


async def page() -> Response:
    html, policy = _page_and_policy()
    return HTMLResponse(html, headers={"content-security-policy": policy})
