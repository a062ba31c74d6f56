"""The REST server. It knows the scheduler only through `scheduler.service`.

http/        sockets and connections
auth         who is asking (with `browsers`)
app          the way from a request to its route
routes/      each parses, makes one call to a service, and replies
routing      how a route declares what it takes and returns (with `bodies`)
problems     errors as problem documents
openapi      the OpenAPI document
"""
