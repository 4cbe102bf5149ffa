"""Display an evaluation in a notebook, without adding styles to the notebook's page."""

from html import escape
from typing import Any

from scoehr.report import summary
from scoehr.report.html import render_html_report


def render_notebook_html(metrics: dict[str, Any]) -> str:
    """Return the findings of `metrics`, followed by the whole report in a sandboxed frame that confines its CSS."""
    items = [
        f"<li><b>{escape(finding.text)}</b></li>" if finding.is_warning else f"<li>{escape(finding.text)}</li>"
        for finding in summary.describe_utility(metrics)
    ]
    # Without a base, the report's internal links would resolve against the notebook's URL.
    report = render_html_report(metrics).replace("<head>", '<head><base href="about:srcdoc">', 1)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{escape(metrics['verdict'])}</b></p><ul>{''.join(items)}</ul>"
        "<details><summary>Full report</summary>"
        f'<iframe sandbox title="Synthetic data report" srcdoc="{escape(report)}"'
        ' style="width: 100%; height: 40em; border: 0; background: white"></iframe></details></div>'
    )
