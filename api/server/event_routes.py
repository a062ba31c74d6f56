"""The stream of events."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1", tags=["jobs"])
