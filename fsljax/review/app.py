"""The HTTP interface of a review session. Requests identify images by id, never by path."""

import inspect
import io
import json
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from fsljax.errors import UserError
from fsljax.images.decode import open_upright_image
from fsljax.review import exports, messages, view
from fsljax.review.session import LabelRequest, ReviewSession, StaleRequestError

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_THUMBNAIL_SIZE = 320
_ENLARGED_SIZE = 1400
_NEAREST_EXAMPLE_COUNT = 6


def build_app(session: ReviewSession, token: str) -> Starlette:
    """Builds the ASGI application.

    Args:
        session: The review to serve.
        token: The secret that every request must have as its query parameter `token`.
    """
    commands: dict[str, Callable[..., str]] = {
        "label": partial(_assign_labels, session),
        "add_class": session.add_class,
        "rename_class": session.rename_class,
        "merge_class": session.merge_class,
        "delete_class": session.delete_class,
        "undo": session.undo,
        "redo": session.redo,
        "finetune": session.start_finetuning,
        "cancel_finetuning": session.cancel_finetuning,
        "copy": partial(exports.copy_images, session),
    }
    assets = {f"/{path.name}": path for path in _PAGE_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES}
    assets["/"] = assets.pop("/index.html")
    routes = [
        *(Route(url, partial(_serve_asset, path, token)) for url, path in assets.items()),
        Route("/state", partial(_serve_state, session)),
        Route("/image/{image_id}", partial(_serve_image, session)),
        Route("/nearest/{image_id}", partial(_serve_nearest_examples, session)),
        Route("/labels.csv", lambda _: Response(exports.export_csv(session), media_type="text/csv")),
        Route(
            "/classifier.fsl",
            lambda _: Response(exports.export_classifier(session), media_type="application/octet-stream"),
        ),
        *(
            Route(f"/{name}", partial(_serve_command, session, command), methods=["POST"])
            for name, command in commands.items()
        ),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]),
        Middleware(BaseHTTPMiddleware, partial(_check_token, token)),
    ]
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers=dict.fromkeys((ValueError, OSError), _serve_error)
    )


async def _check_token(token: str, request: Request, call_next: RequestResponseEndpoint) -> Response:
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        message = "The address changes each time `fsljax review` starts. Open the whole address that it printed."
        return PlainTextResponse(message, 403)
    response = await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _serve_asset(path: Path, token: str, request: Request) -> Response:
    return Response(path.read_text("utf-8").replace("__TOKEN__", token), media_type=_MEDIA_TYPES[path.suffix])


def _serve_state(session: ReviewSession, request: Request) -> Response:
    if request.query_params.get("after") == str(session.pipeline.version):
        return Response(status_code=204)
    return _make_json_response(view.build_state(session))


def _serve_image(session: ReviewSession, request: Request) -> Response:
    """Re-encodes the image, so that the browser shows every format upright and never receives the file's bytes."""
    path = session.find_image_path(request.path_params["image_id"])
    if path is None:
        return PlainTextResponse("There is no such photo.", 404)
    image_size = _ENLARGED_SIZE if "large" in request.query_params else _THUMBNAIL_SIZE
    image = open_upright_image(path, image_size * 2 // 3)
    image.thumbnail((image_size, image_size))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return Response(buffer.getvalue(), media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def _serve_nearest_examples(session: ReviewSession, request: Request) -> Response:
    labels = session.find_nearest_examples(request.path_params["image_id"], _NEAREST_EXAMPLE_COUNT)
    return _make_json_response([{"id": content_hash, "label": label} for content_hash, label in labels.items()])


async def _serve_command(session: ReviewSession, command: Callable[..., str], request: Request) -> Response:
    """Responds with the new state, and the command's acknowledgement as its `message`."""

    def run_command(body: bytes) -> Response:
        message = command(**_parse_arguments(command, body))
        return _make_json_response(view.build_state(session) | {"message": message})

    return await run_in_threadpool(run_command, await request.body())


def _parse_arguments(command: Callable[..., str], body: bytes) -> dict[str, Any]:
    """Checks a JSON object against the names and the type annotations of the parameters of `command`."""
    arguments = json.loads(body)
    signature = inspect.signature(command)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"Invalid request body: {error}.") from error
    for name, value in arguments.items():
        if not isinstance(value, signature.parameters[name].annotation):
            raise UserError(f"Invalid request body: {name} has the type {type(value).__name__}.")
    return arguments


def _assign_labels(session: ReviewSession, labels: list, create_class: bool = False) -> str:
    requests = []
    for item in labels:
        match item:
            case [str() as image_id, str() as label, str() | None as previous_label]:
                requests.append(LabelRequest(image_id, label, previous_label))
            case _:
                raise UserError("Invalid request body: each item of labels must be [id, label, previous_label].")
    return session.assign_labels(requests, create_class)


def _serve_error(request: Request, error: Exception) -> Response:
    message = messages.format_os_error(error) if isinstance(error, OSError) else str(error)
    status_code = 409 if isinstance(error, StaleRequestError) else 400
    return Response(message.encode(errors="replace"), status_code, media_type="text/plain")


def _make_json_response(value: Any) -> Response:
    """Escapes non-ASCII characters, since a file name need not be valid Unicode."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")
