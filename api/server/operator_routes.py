"""Routes that look after the machine and the store."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1", tags=["operate"])
