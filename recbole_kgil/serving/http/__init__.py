"""The HTTP server: FastAPI routes under uvicorn."""
