"""Expert parallelism: tokens go to the replica that has their expert, and the results come back.

The replicas of a group exchange in *rounds*. Each posts a request on the host, and then all serve each kind of request
together, with one all-to-all there and one back. A replica that has ended its action, has no rows or has failed goes
on serving until all have ended. So the replicas may take different branches, and none waits for a round in vain:

    replica 0    forward of layer 1    forward of layer 2    ended
    replica 1    forward of layer 1    fails; ended          ended

The experts' autograd graph stays with the replica that has computed it. The token's own replica saves a *ticket* for
backward, and the graph is freed once no replica has its ticket any more. A checkpoint therefore frees it too.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from stagewise import private
from stagewise.errors import ConfigError, RankLost
from stagewise.model import experts, randomness
from stagewise.model.scope import AbsentTensorUsed, Scope
from stagewise.model.state import absent
from stagewise.parallel.context import ParallelContext, rank_error
from stagewise.parallel.placement import ParameterPlacement
from stagewise.utils.overrides import Overrides

_TOPIC = "the exchange with the experts"
_ENDED, _FINISHED = "ended", "finished"
"""The requests of a replica that has no more for this action, and of one that has no more for the whole call."""


class _Forward(NamedTuple):
    """A request to apply a layer. Equal requests are served together."""

    layer: str
    width: int
    dtype: torch.dtype
    autocast: torch.dtype | None
    with_graph: bool
    tokens_require_grad: bool


class _Backward(NamedTuple):
    """A request for the gradient of an earlier forward's tokens, which `accumulates` that of the weights too."""

    ticket: int
    accumulates: bool


class _Post(NamedTuple):
    """What a replica tells the others in a round."""

    request: _Forward | _Backward | str
    counts: Sequence[int] = ()
    """For a forward, the number of tokens for each of the layer's experts."""
    dropped: Sequence[int] = ()
    """The tickets that the replica no longer has."""


class _Served(NamedTuple):
    """What a replica keeps of a forward for its backward."""

    request: _Forward
    sent: list[int]
    received: list[int]
    """These two are the numbers of tokens that went to each replica, and that came from each."""
    holders: set[int]
    """The replicas that still have the ticket."""
    result: Any
    """The autograd edge of the experts' result, or None if they had no tokens."""
    anchor: Tensor
    """A leaf that stands for the tokens, so that the graph does not keep those."""
    gradients: list[Tensor]
    """Backward puts the tokens' gradient here."""


class ExpertExchange:
    """Sends every later call of the model's layers of experts through the rounds. A copy of a layer is not affected."""

    def __init__(self, root: nn.Module, placement: ParameterPlacement, context: ParallelContext) -> None:
        self._placement, self._context, self._group = placement, context, context.ep_group
        self._layers = experts.layers(root) if context.ep_size > 1 else {}
        self._names = {name: placement.tensors.within(layer) for name, layer in self._layers.items()}
        self._served: dict[int, _Served] = {}
        self._tickets = itertools.count()
        self._dropped: list[int] = []
        self._failures: list[BaseException] = []
        self._other_work: Callable[[], bool] = lambda: False
        for name, layer in self._layers.items():
            vars(layer)[private.CALL] = experts.routed_by(layer, functools.partial(self._route, name))

    def overlapping(self, other_work: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
        """Within the block, call `other_work` while tokens are under way, until it returns False for having none."""
        return Overrides([(self, "_other_work", other_work)])

    @contextlib.contextmanager
    def serving(self, until_finished: bool = False) -> Iterator[None]:
        """Enter this on all replicas around code that may call experts outside the executor. See `end`."""
        try:
            yield
        except RankLost:
            raise
        except BaseException:
            with contextlib.suppress(ConfigError):  # the first failure counts
                self.end(until_finished)
            raise
        self.end(until_finished)

    def end(self, until_finished: bool = False) -> None:
        """Serve the other replicas until each has called this too, and then raise what has failed here meanwhile.

        With `until_finished`, go on until each has called it in that way, however often it has called it otherwise.
        """
        self.serve(until_finished)
        self._raise_failure()

    def serve(self, until_finished: bool = False) -> None:
        """Like `end`, but keep a failure for the next call to raise."""
        request, awaited = (_FINISHED, {_FINISHED}) if until_finished else (_ENDED, {_ENDED, _FINISHED})
        while self._layers and not awaited.issuperset(self._round(request)[0]):
            pass

    def forward(self, request: _Forward, tokens: Tensor, counts: list[int]) -> tuple[Tensor, Tensor | None]:
        """Return the experts' results for tokens that are sorted by expert, and the ticket if they have a backward."""
        _, (results, number) = self._round(request, tokens, counts)
        ticket = None
        if number in self._served:
            ticket = torch.tensor(number, device="cpu")
            weakref.finalize(ticket.untyped_storage(), self._dropped.append, number)
        self._raise_failure()
        return results, ticket

    def backward(self, ticket: int, gradient: Tensor) -> Tensor:
        """Return the tokens' gradient, given that of their results."""
        if torch.is_grad_enabled():
            raise ConfigError("expert_parallel has no second derivative of the experts. Leave out create_graph=True.")
        if ticket not in self._served or ticket in self._dropped:
            raise ConfigError("The model's saved_tensors_hooks have lost the experts' graph. Use recompute= instead.")
        _, result = self._round(_Backward(ticket, private.accumulating()), gradient)
        self._raise_failure()
        return result

    def _route(self, name: str, layer: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Take the place of a layer's `forward`."""
        for weight in self._names[name]:
            if weight not in self._placement.parameters:
                raise AbsentTensorUsed(weight)
        device = hidden.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        is_trained = any(parameter.requires_grad for parameter in layer.parameters())

        def compute(tokens: Tensor, counts: Tensor) -> Tensor:
            with_graph = torch.is_grad_enabled() and (is_trained or tokens.requires_grad)
            request = _Forward(name, tokens.shape[1], tokens.dtype, autocast, with_graph, tokens.requires_grad)
            anchor = torch.empty(0, device="cpu", requires_grad=with_graph)  # in case the tokens need no gradient
            return _Exchange.apply(tokens, anchor, self, request, counts.tolist())

        with private.no_modes():  # whatever watches the model has planned with the layer's own operations
            return experts.mixed(hidden, index, weights, layer.num_experts, compute)

    def _round(self, request: Any, rows: Tensor | None = None, counts: Sequence[int] = ()) -> tuple[list[Any], Any]:
        """Post a request and serve all that are posted. Return the replicas' requests, and the answer to this one."""
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        with self._context.collective_in_action():
            posts = self._group.all_gather_object(_TOPIC, _Post(request, counts, dropped))
        for member, post in enumerate(posts):
            for ticket in post.dropped:
                self._served[ticket].holders.remove(member)
                if not self._served[ticket].holders:
                    del self._served[ticket]
        requests = [post.request for post in posts]
        answers: dict[Any, Any] = {}
        try:
            with private.no_modes(), private.no_saved_tensor_hooks(), torch.no_grad():
                for kind in dict.fromkeys(requests):
                    own_rows = rows if kind == request else None
                    if isinstance(kind, _Forward):
                        answers[kind] = self._serve_forward(kind, posts, own_rows)
                    elif isinstance(kind, _Backward):
                        answers[kind] = self._serve_backward(kind, posts, own_rows)
        except RankLost:
            raise
        except Exception as error:  # such as no memory to receive into; the others wait in the all-to-all
            raise rank_error(self._context.global_rank, _TOPIC, error, RankLost) from error
        return requests, answers.get(request)

    def _serve_forward(self, request: _Forward, posts: list[_Post], rows: Tensor | None) -> tuple[Tensor, int]:
        """Apply this replica's experts to all replicas' tokens. Return the results for `rows`, and the ticket."""
        layer, rank, size = self._layers[request.layer], self._group.rank, self._group.ranks
        holders = {member for member, post in enumerate(posts) if post.request == request}
        none = [0] * layer.num_experts
        by_member = [post.counts if member in holders else none for member, post in enumerate(posts)]
        counts = torch.tensor(by_member, device="cpu").view(size, size, -1)  # by sender, receiver and expert
        sent, received = counts[rank].sum(1).tolist(), counts[:, rank].sum(1).tolist()
        tokens = self._all_to_all(request, rows, sent, received)
        anchor, results, edge = torch.empty(0, device="cpu", requires_grad=True), None, None
        gradients: list[Tensor] = []
        with self._noting_failure(), torch.set_grad_enabled(request.with_graph):
            # If no replica has tokens, a user's layer still decides between gradients of zero and none.
            if len(tokens) or (isinstance(layer, experts.Experts) and not counts.any()):
                index = torch.arange(counts.shape[2], device="cpu").repeat(size)
                index = index.repeat_interleave(counts[:, rank].flatten()).to(tokens.device)
                if request.tokens_require_grad:
                    tokens = _Entrance.apply(tokens, anchor, gradients)
                results = self._apply(request, tokens, index)
                edge = get_gradient_edge(results) if results.requires_grad else None
        del tokens
        ticket = next(self._tickets)
        has_graph = request.with_graph
        if has_graph and not request.tokens_require_grad:  # a reentrant checkpoint then ignores the weights too
            with self._context.collective_in_action():
                has_graph = any(self._group.all_gather_object(_TOPIC, edge is not None))
        if has_graph:
            self._served[ticket] = _Served(request, sent, received, holders, edge, anchor, gradients)
        return self._all_to_all(request, results, received, sent), ticket

    def _serve_backward(self, request: _Backward, posts: list[_Post], rows: Tensor | None) -> Tensor:
        """Run this replica's experts backward, and return the gradient of this replica's tokens.

        A replica that has had tokens in the forward, but does not ask now, counts with a gradient of zero.
        """
        served = self._served[request.ticket]
        gradient = self._all_to_all(served.request, rows, served.sent, served.received)
        if served.result is not None:
            inputs = None if request.accumulates else [served.anchor]
            with self._noting_failure(), self._unguarded(served.request.layer), _as_plain_backward(gradient):
                torch.autograd.backward([served.result], [gradient], retain_graph=True, inputs=inputs)
        del gradient
        result = served.gradients.pop() if served.gradients else None
        return self._all_to_all(served.request, result, served.received, served.sent)

    def _apply(self, request: _Forward, tokens: Tensor, index: Tensor) -> Tensor:
        """Run the layer's own `forward` on this replica's experts, with one expert of weight 1 for each token."""
        layer, device = self._layers[request.layer], self._context.device
        share = Overrides([(layer, "num_experts", layer.num_experts // self._group.ranks)])
        autocast = torch.autocast(device.type, request.autocast, request.autocast is not None, cache_enabled=False)
        rng_state = randomness.torch_state(device)
        with Scope(randomness.RngKey((), device)) as scope, share, autocast, self._unguarded(request.layer):
            scope.unit = request.layer
            results = layer.forward(tokens, index[:, None], tokens.new_ones(len(tokens), 1))
        if scope.losses or scope.metrics or scope.stashed or randomness.torch_state(device) != rng_state:
            raise ConfigError(
                f"{request.layer} draws random numbers, or calls sw.add_loss or the like, but under expert_parallel "
                "it sees other replicas' tokens. Do that in the module around it."
            )
        return results.to(request.dtype).view(tokens.shape)

    def _all_to_all(self, request: _Forward, rows: Tensor | None, sent: list[int], received: list[int]) -> Tensor:
        """Send so many rows to each replica, and return those that come. Without `rows`, zeros are sent."""
        collectives, width = self._context.ep_collectives, request.width
        output = torch.empty(sum(received), width, dtype=request.dtype, device=self._context.device)
        rows = output.new_zeros(sum(sent), width) if rows is None else rows.detach().contiguous()
        sizes = [[count * width for count in counts] for counts in (received, sent)]
        with self._context.collective_in_action():
            wait = collectives.all_to_all(output.view(-1), rows.view(-1), *sizes)
            with self._noting_failure(), torch.autocast(output.device.type, enabled=False):
                collectives.overlap(self._other_work)
            wait()
        return output

    @contextlib.contextmanager
    def _unguarded(self, layer: str) -> Iterator[None]:
        """Make a layer's parameters usable for the block. A pass guards them, since they are not whole."""
        parameters = {name: self._placement.tensors[name] for name in self._names[layer]}
        guarded = [name for name, parameter in parameters.items() if absent.is_absent(parameter)]
        for name in guarded:
            absent.unguard(parameters[name])
        try:
            yield
        finally:
            for name in guarded:
                absent.guard(parameters[name], name, self._placement.experts.shapes[name])

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Put a failure off until the round has ended, so that the other replicas still get an answer."""
        try:
            yield
        except (Exception, AbsentTensorUsed) as error:
            self._failures.append(error)

    def _raise_failure(self) -> None:
        if self._failures:
            del self._failures[1:]
            raise self._failures.pop()


@contextlib.contextmanager
def _as_plain_backward(gradient: Tensor) -> Iterator[None]:
    """Run a backward without autocast, and on this thread, since inline ranks share the one that a GPU has."""
    with torch.autocast(gradient.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
        yield


class _Exchange(torch.autograd.Function):
    """Stands for the experts in the graph of the replica that the tokens belong to."""

    @staticmethod
    def forward(
        context: Any, tokens: Tensor, anchor: Tensor, exchange: ExpertExchange, request: _Forward, counts: list[int]
    ) -> Tensor:
        results, ticket = exchange.forward(request, tokens, counts)
        if ticket is None:
            context.mark_non_differentiable(results)
        context.save_for_backward(ticket)
        context.exchange = exchange
        return results

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ticket,) = context.saved_tensors
        return context.exchange.backward(int(ticket), gradient), None, None, None, None


class _Entrance(torch.autograd.Function):
    """Begins the experts' graph, and adds the tokens' gradient to a list."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, anchor: Tensor, gradients: list[Tensor]) -> Tensor:
        context.gradients = gradients
        return tokens.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        context.gradients.append(gradient)
        return None, None, None
