"""GET /about: what the page needs to know about the server."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.config import limits
from firstlight.config.chatting import chat_defaults
from firstlight.frontend.intake import Intake
from firstlight.server.replies import Json, json_response
from firstlight.server.service import Service
from firstlight.startup.plan import StartPlan
from firstlight.startup.report import plan_rows
from firstlight.version import __version__


def _valid(text: str) -> str:
    """A folder's name need not be valid UTF-8, but a reply must be."""
    return text.encode(errors="replace").decode()


def _use(intake: Intake) -> Json | None:
    """What the model is for, unless it chats."""
    if pooling := intake.pooling:
        kind = "rerank" if pooling.task == "classify" and pooling.width == 1 else pooling.task
        return {"title": pooling.title, "kind": kind, "width": pooling.width}
    return None if intake.template.source() else {"title": "a model with no chat template", "kind": "complete"}


def route(service: Service, plan: StartPlan) -> Route:
    intake, settings = service.intake, service.settings
    notices = [*plan.notices, *intake.template.notices, *intake.reply_format.notices]

    async def about(_: Request) -> Response:
        """Give the start plan, what the model takes, and the sampling defaults of a chat."""
        return json_response(
            {
                "model": service.model_name,
                "version": __version__,
                "plan": [(name, _valid(value)) for name, value in plan_rows(plan)],
                "notices": [_valid(notice) for notice in notices],
                "context": intake.context,
                "max_pictures": settings.most_pictures if plan.model.tower else 0,
                "max_request_bytes": limits.BODY_BYTES,
                "reasons": intake.reply_format.reasoning is not None,
                "defaults": chat_defaults(intake.defaults, settings),
                "use": _use(intake),
            }
        )

    return Route("/about", about)
