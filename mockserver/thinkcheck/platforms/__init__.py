"""Adapters between the cloud platforms and the Messages API.

To add a platform, subclass `base.CloudAdapter` in a new module, and list the subclass in `routing`.
If its URLs have a new prefix, also add that to `PLATFORM_PATH` in `mockserver.http.messages`.
"""
