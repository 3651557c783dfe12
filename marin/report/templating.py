"""Jinja as the report and the browser both use it: text is escaped, and figures read alike."""

import jinja2

from marin.basics.formatting import short_count, short_factor, short_flops
from marin.scaling.results import error_text


def template_environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "count": short_count,
        "error": error_text,
        "factor": short_factor,
        "flops": short_flops,
        "loss": "{:.4f}".format,
        "share": "{:.1%}".format,
        "thousands": "{:,}".format,
    }
    return environment
