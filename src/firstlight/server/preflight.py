"""The server's own part of the start plan: names, TLS files and extras, checked before the model loads."""

import ssl
from importlib.util import find_spec

from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs or settings.ssl_ciphers:
            raise StartError(Cause.BAD_ARGUMENT, "TLS flags were given without --ssl-certfile.", "add --ssl-certfile")
        return None
    context, step = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile and --ssl-keyfile"
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        if settings.ssl_ca_certs and (step := "--ssl-ca-certs"):
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers and (step := "--ssl-ciphers"):
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        fix = "name readable PEM files, with a key that matches the certificate and has no password"
        raise StartError(Cause.BAD_ARGUMENT, f"{step} cannot be used: {error.strerror or error}.", fix) from error
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    return context


def check_text(settings: Settings) -> None:
    """A shell can pass any bytes, but replies and headers must be able to hold these."""
    sent = {name: getattr(settings, name) for name in ("served_model_name", "api_key")}
    in_headers = {name: getattr(settings, name) for name in ("allowed_origins", "allowed_methods", "allowed_headers")}
    for encoding, given in (("UTF-8", sent), ("ASCII", in_headers | {"root_path": [settings.root_path]})):
        for name, texts in given.items():
            try:
                "".join(texts).encode(encoding)
            except UnicodeError:
                flag = "--" + name.replace("_", "-")
                raise StartError(Cause.BAD_ARGUMENT, f"{flag} is not valid {encoding}.", f"retype {flag}") from None


def check_extras(settings: Settings) -> None:
    packages = ("opentelemetry", "opentelemetry.sdk", "opentelemetry.exporter", "opentelemetry.exporter.otlp")
    if settings.otlp_traces_endpoint and not all(find_spec(name) for name in packages):
        message = "--otlp-traces-endpoint needs OpenTelemetry, which is not installed."
        raise StartError(Cause.BAD_ARGUMENT, message, "pip install 'firstlight[otel]'")
