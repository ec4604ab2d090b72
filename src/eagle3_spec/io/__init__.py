"""Reading untrusted files: sources, containers and JSON with positions. Nothing here is executed."""
