"""Chooses a replica for each request: the one that knows most of its prompt, unless that one is much busier."""

from collections import OrderedDict

from firstlight.frontend.request import Request

PIECE_TOKENS = 32
REMEMBERED_PIECES = 100_000
TOLERATED_IMBALANCE = 2  # sequences


class Router:
    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self._assigned: dict[Request, int] = {}
        self._holders: OrderedDict[int, int] = OrderedDict()  # the last replica to see a prefix, by the prefix's hash

    def assign(self, request: Request, by_prefix: bool = True) -> int:
        by_prefix = by_prefix and len(self._loads) > 1
        replica = self._choose(request) if by_prefix else self._loads.index(min(self._loads))
        self._assigned[request] = replica
        self._loads[replica] += request.params.n
        return replica

    def release(self, request: Request) -> int:
        replica = self._assigned.pop(request)
        self._loads[replica] -= request.params.n
        return replica

    def _choose(self, request: Request) -> int:
        prompt = request.prompt
        tokens, prefixes = prompt.tokens, [hash((prompt.cache_salt, prompt.adapter and prompt.adapter.key))]
        for end in range(PIECE_TOKENS, len(tokens) + 1, PIECE_TOKENS):
            prefixes.append(hash((prefixes[-1], *tokens[end - PIECE_TOKENS : end])))
        idlest = self._loads.index(min(self._loads))
        replica = next((self._holders[prefix] for prefix in reversed(prefixes) if prefix in self._holders), idlest)
        if self._loads[replica] > self._loads[idlest] * 1.25 + TOLERATED_IMBALANCE:
            replica = idlest
        for prefix in prefixes[1:]:
            self._holders[prefix] = replica
            self._holders.move_to_end(prefix)
        while len(self._holders) > REMEMBERED_PIECES:
            self._holders.popitem(last=False)
        return replica
