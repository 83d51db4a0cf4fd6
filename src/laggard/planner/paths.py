"""C4P: one path per connection, for all jobs together."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, link_loads, mix, pack, stack
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.fabric.striping import StripedRoutes, striped_routes
from laggard.planner.bounds import cut_bound, split_flow_bound
from laggard.planner.choices import Choices, ClosChoices, ProbedChoices, RailChoices
from laggard.planner.colouring import coloured_paths
from laggard.planner.demand import Demand
from laggard.planner.reweighting import reweight
from laggard.planner.search import Assignment
from laggard.schema.errors import LaggardError
from laggard.schema.plans import Seconds
from laggard.schema.wording import counted, listed

PLAN_MOVES, REPLAN_MOVES = 30_000, 2_000
"""About 2 s and 0.15 s of search at most."""
WORTH_MOVING = 1.05
"""In a re-plan, connections on healthy links move only for this gain: each move interrupts a running job."""
_LIKE_SIZE = 4
_ECMP_ROUTES, _ECMP_SEEDS = 1 << 16, (8, 64)
"""Small cases vary most from seed to seed, and get the most seeds."""


@dataclass(frozen=True)
class Routing:
    links: Ints
    weights: Floats
    ecmp_links: Ints
    """Under the hash seed with the median time."""
    seconds: Seconds
    phases: dict[str, float] = field(default_factory=dict)
    """The planned seconds of each, where the demand has any."""
    astray: int = 0
    """Of a RailX collective's connections, those between nodes that no one rail joins."""


def choose_paths(
    fabric: Clos | RailX,
    demand: Demand,
    probed: Mapping[int, Ints] | None = None,
    earlier: Ints | None = None,
) -> Routing:
    """`probed` limits some connections to these paths. With `earlier` paths, as many as possible are kept."""
    if not demand.phases:
        return _at_once(fabric, demand, probed, earlier)
    phases, parts = demand.rows_by_phase(), []
    for rows in phases.values():
        limits = (
            {at: probed[row] for at, row in enumerate(rows.tolist()) if row in probed} if probed else None
        )
        parts.append(_at_once(fabric, demand.part(rows), limits, None if earlier is None else earlier[rows]))
    place = np.argsort(np.concatenate(list(phases.values())))
    return Routing(
        stack([part.links for part in parts])[place],
        np.concatenate([part.weights for part in parts])[place],
        stack([part.ecmp_links for part in parts])[place],
        Seconds(*np.sum([astuple(part.seconds) for part in parts], axis=0).tolist()),
        {name: part.seconds.planned for name, part in zip(phases, parts, strict=True)},
        sum(part.astray for part in parts),
    )


def _at_once(
    fabric: Clos | RailX, demand: Demand, probed: Mapping[int, Ints] | None, earlier: Ints | None
) -> Routing:
    moving = np.flatnonzero(demand.src != demand.dst)
    rows = {row: at for at, row in enumerate(moving.tolist())}
    limits = {rows[row]: paths for row, paths in (probed or {}).items() if row in rows}
    if not len(moving):
        nothing = np.full((len(demand.src), 0), NO_LINK)
        return Routing(nothing, np.ones(len(nothing)), nothing, Seconds(0, 0, 0))
    problem = _Problem(
        fabric, demand.src[moving], demand.dst[moving], demand.sizes[moving], limits, demand.striped
    )
    if demand.observed is not None:
        problem.observe(demand.observed[moving])
    if earlier is not None:
        routing = problem.replan(earlier[moving], demand.pairs()[moving])
    elif demand.striped and isinstance(fabric, RailX):
        routing = problem.plan_striped(striped_routes(fabric, problem.src, problem.dst))
    else:
        routing = problem.plan()

    place = np.full(len(demand.src), -1)
    place[moving] = np.arange(len(moving))
    links, ecmp = (
        stack([pack(part), np.empty((1, 0), np.int64)])[place] for part in (routing.links, routing.ecmp_links)
    )
    return replace(routing, links=links, weights=np.append(routing.weights, 1)[place], ecmp_links=ecmp)


class _Problem:
    def __init__(
        self,
        fabric: Clos | RailX,
        src: Ints,
        dst: Ints,
        sizes: Floats,
        probed: Mapping[int, Ints],
        striped: bool,
    ):
        self.fabric, self.src, self.dst, self.sizes, self.probed = fabric, src, dst, sizes, probed
        self.cost = np.divide(
            1, fabric.capacity, out=np.zeros(len(fabric.capacity)), where=fabric.capacity > 0
        )
        # Hashing has little say on RailX, where each chip's connections take its nearest rails.
        draws = 1 if striped else int(np.clip(_ECMP_ROUTES // len(src), *_ECMP_SEEDS))
        self.ecmp, self._observed = self._ecmp_samples(draws), False

        # Links of single-port NICs have a fixed load. The rest are balanced even if those take longer.
        free_capacity = fabric.capacity.copy()
        choices: Choices
        if isinstance(fabric, Clos):
            choices = ClosChoices(fabric, src, dst)
            free_capacity[: fabric.host_links] += np.inf if fabric.port_leaf.shape[1] == 1 else 0
        else:
            choices = RailChoices(fabric, src, dst, self.ecmp[0][1])
        self.choices = ProbedChoices(probed, choices) if probed else choices
        self.free_cost = np.where(np.isfinite(free_capacity), self.cost, 0)
        self.floor_s = cut_bound(
            fabric, src, dst, sizes, np.where(self.cost > 0, free_capacity, 0), whole=True
        )

    def _ecmp_samples(self, draws: int) -> list[tuple[float, Ints]]:
        """Monte Carlo samples of ECMP: times and paths for many draws of source ports, the quickest first."""
        samples = []
        for seed in range(draws):
            routes = self.fabric.route(self.src, self.dst, mix(seed, np.arange(len(self.src))) % (1 << 16))
            if not routes.reachable.all():
                raise self._partitioned(~routes.reachable)
            samples.append((self._seconds(routes.links, self.sizes), routes.links))
        return sorted(samples, key=lambda sample: sample[0])

    def observe(self, links: Ints) -> None:
        """The hash's own choice is known, and stands in for the samples."""
        self.ecmp, self._observed = [(self._seconds(links, self.sizes), links)], True

    def _seconds_in_turn(self, links: Ints, sizes: Floats) -> float:
        """If only connections of like size run at once: a job's gradients, or else its pipeline's sends."""
        size_class = np.floor(
            np.log(self.sizes.max(initial=1) / np.maximum(self.sizes, 1)) / np.log(_LIKE_SIZE)
        )
        return max(self._seconds(links, sizes * (size_class == each)) for each in np.unique(size_class))

    def _partitioned(self, cut: Flags) -> LaggardError:
        nodes, per_node = self.fabric.nodes, self.fabric.nics_per_node
        ends = zip(self.src[cut] // per_node, self.dst[cut] // per_node, strict=True)
        pairs = list(dict.fromkeys(f"{nodes[src]} to {nodes[dst]}" for src, dst in ends))
        dead = [self.fabric.link_name(2 * int(cable)) for cable in np.flatnonzero(self.cost[::2] == 0)]
        cause = f"with {listed(dead)} down" if dead else "and no cable leads there"
        return LaggardError(
            f"the fabric is partitioned {cause}: no path for {counted(int(cut.sum()), 'connection')}, "
            f"from {listed(pairs)}"
        )

    def _seconds(self, links: Ints, sizes: Floats) -> float:
        load = link_loads(links, sizes, len(self.cost))
        return float((load[load > 0] / self.fabric.capacity[load > 0]).max(initial=0))

    def _unusable(self, links: Ints) -> Flags:
        """Paths that are missing, cross a dead link, or have no probed source port."""
        unusable = ~self.fabric.alive(links) | (links == NO_LINK).all(axis=1)
        packed = pack(links) if self.probed else links
        for row, paths in self.probed.items():
            both = stack([packed[[row]], paths])
            unusable[row] |= not (both[1:] == both[0]).all(axis=1).any()
        return np.asarray(unusable)

    def _on_slow_links(self, links: Ints) -> Flags:
        slow = (self.fabric.capacity < self.fabric.nominal) & (self.free_cost > 0)
        return np.asarray(np.append(slow, False)[links].any(axis=1))

    def plan(self) -> Routing:
        quickest_ecmp = self.ecmp[0][1]
        if isinstance(self.fabric, Clos):
            first = coloured_paths(self.fabric, self.src, self.dst, self.sizes)
            to_place = self._unusable(first) | self._on_slow_links(first)
        else:
            first, to_place = quickest_ecmp, np.ones(len(self.src), bool)
        state = Assignment(first, self.sizes, self.free_cost, self.choices)
        state.place(to_place)
        by_hash = Assignment(quickest_ecmp, self.sizes, self.free_cost, self.choices)
        if by_hash.seconds < state.seconds and not self._unusable(quickest_ecmp).any():
            state = by_hash
        if state.seconds > self.floor_s * (1 + 1e-9):
            split_s = split_flow_bound(self.choices, self.sizes, self.free_cost, state.seconds)
            self.floor_s = max(self.floor_s, split_s)
        state.improve(self.floor_s, PLAN_MOVES)
        return self._routing(state.links, np.ones(len(self.src)), max(self.floor_s, self._bound(whole=True)))

    def plan_striped(self, striped: StripedRoutes) -> Routing:
        """Even stripes cannot be bettered on their own rails, so it searches only for what is slower."""
        state = Assignment(striped.links, self.sizes, self.free_cost, self.choices)
        state.place(self._unusable(striped.links))
        settled = striped.in_lane | (
            self.src // self.fabric.nics_per_node == self.dst // self.fabric.nics_per_node
        )
        load = link_loads(striped.links[settled], self.sizes[settled], len(self.cost))
        state.improve(max(self.floor_s, float((load / self.fabric.nominal).max())), PLAN_MOVES)
        routing = self._routing(
            state.links, np.ones(len(self.src)), max(self.floor_s, self._bound(whole=True))
        )
        return replace(routing, astray=int((~settled).sum()))

    def replan(self, earlier: Ints, pair: Ints) -> Routing:
        state = Assignment(earlier, self.sizes, self.free_cost, self.choices)
        earlier, must_move = state.links.copy(), self._unusable(earlier)
        state.place(must_move)
        repaired, repaired_s = state.links.copy(), state.seconds
        state.improve(self.floor_s * WORTH_MOVING, REPLAN_MOVES)
        if state.seconds * WORTH_MOVING > repaired_s:
            state.reset(repaired)
        state.move_back(np.flatnonzero((state.links != earlier).any(axis=1) & ~must_move), earlier)

        shifted_floor_s = self._bound(whole=False)
        weights = reweight(state.links, self.sizes, pair, self.fabric.capacity, shifted_floor_s)
        return self._routing(
            state.links, weights, self._bound(whole=True) if all(weights == 1) else shifted_floor_s
        )

    def _bound(self, whole: bool) -> float:
        return cut_bound(self.fabric, self.src, self.dst, self.sizes, self.fabric.capacity, whole)

    def _routing(self, links: Ints, weights: Floats, bound_s: float) -> Routing:
        planned_s = self._seconds(links, self.sizes * weights)
        ecmp_s = float(np.mean([seconds for seconds, _ in self.ecmp]))
        if self._observed and planned_s:
            # The gain must not count the parting of connections that never meet in time.
            before_s = self._seconds_in_turn(self.ecmp[0][1], self.sizes)
            ecmp_s = planned_s * before_s / self._seconds_in_turn(links, self.sizes * weights)
        # Equal times must print as equal, whatever order they were summed in.
        ecmp_s, bound_s = (planned_s if np.isclose(s, planned_s, 1e-7, 0) else s for s in (ecmp_s, bound_s))
        return Routing(links, weights, self.ecmp[len(self.ecmp) // 2][1], Seconds(planned_s, ecmp_s, bound_s))
