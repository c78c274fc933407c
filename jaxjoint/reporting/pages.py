"""The rendering of figures and templates that every HTML page shares."""

import base64
import io
from importlib import resources
from typing import TYPE_CHECKING, Any

from jaxjoint.reporting.numbers import format_number, format_percentage

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_image(figure: "Figure") -> dict[str, Any]:
    """Close `figure`, and return its base64-encoded PNG and its width in CSS pixels."""
    from matplotlib import pyplot

    buffer = io.BytesIO()
    try:
        figure.savefig(buffer, format="png", dpi=144, metadata={"Software": None})
    finally:
        pyplot.close(figure)
    return {"png": base64.b64encode(buffer.getvalue()).decode(), "width": round(96 * figure.get_figwidth())}


def render_page(template_name: str, **variables: Any) -> bytes:
    """Render one of the files in `templates/`, escaping every value as text."""
    import jinja2

    directory = resources.files("jaxjoint.reporting") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (directory / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": format_number, "percentage": format_percentage, "integer": "{:,.0f}".format}
    return environment.get_template(template_name).render(variables).encode()
