"""The one pipeline that checks a request, and the workspaces that store its results. No I/O."""
