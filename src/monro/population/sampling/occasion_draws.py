"""Compiled: importance sampling of a subject with many occasions, one occasion at a time.

A joint sample's weight is a product over the occasions, so its variance grows exponentially with their number. Here
each lane draws the shared effects once, and several *candidates* for each occasion; one call of the model evaluates a
candidate of every occasion. A draw then combines one candidate per occasion, selected by the density of that occasion's
rows. It is weighted by the likelihood of all the rows, over the probability of the selection. Its expected weight is
the mean over all combinations of the ordinary importance weight, so the estimate is unbiased whatever the selection
ignores, as when drug carries over.

Carry-over only adds variance. Against that, a candidate is judged on the segments of its *span*, its own and the next
few, and is evaluated while the others in that span are at their centres.

The effects are the proposal's centre plus its Cholesky factor, by rank, times the scratch `normals`.
"""

import math

from monro.compiler import (
    LANE_INDEX,
    Expr,
    FunctionBuilder,
    Index,
    ModuleBuilder,
    Value,
    convert_to_expr,
    draw_bits,
    draw_normal,
    draw_uniform,
    exp,
    extract_lane,
    is_finite,
    lane_any,
    lane_sum,
    log,
    maximum,
    minimum,
    softplus,
    where,
)
from monro.compiler.linalg import emit_dot_product, emit_sum
from monro.kernels import RECORD_DENSITIES
from monro.population.sampling.buffers import CANDIDATE_COUNT, DIFFERENCE_LANES, OCCASION_DRAW_ARGUMENTS
from monro.population.sampling.draws import emit_proposal, emit_weight_normalisation
from monro.population.sampling.kernel_builder import SamplerKernelBuilder
from monro.population.sampling.occasion_segments import MIN_OCCASION_COUNT, Segments

# Each coordinate is logistic, with this scale in SDs. Unlike a mixture, that keeps the weight smooth on a lattice.
_LOGISTIC_SCALE = 0.65
# An occasion's last candidate, and the shared effects from this lane on, come from the prior.
_PRIOR_CANDIDATE, _FIRST_PRIOR_LANE = CANDIDATE_COUNT - 1, 28
# One round of candidates stands for this many blocks of a joint sample.
_BLOCKS_PER_ROUND = 16
# Another occasion's candidate may have made a call fail, so its candidates keep this weight, relative to the best.
_FAILED_WEIGHT = 0.05
# A span is long enough if the mean squared change in the log density beyond it, when an occasion is redrawn, is under
# this times its length: a longer span costs more calls, and so saves less.
_MAX_OMITTED_VARIANCE, _MAX_SPAN = 0.012, 4
# Below this variance of the log weight, times the span, a joint sample is more precise for its cost.
_MIN_JOINT_VARIANCE = 0.25
# The prior's candidates find an occasion's other modes, unless the prior's volume exceeds the proposal's by this ratio.
_MAX_VOLUME_RATIO = 100.0
# Beyond this or its reciprocal, a product of SDs is moved into the log density, before it can overflow.
_MAX_PRODUCT = 1e100


class _OccasionBuilder(SamplerKernelBuilder):
    def __init__(self, module: ModuleBuilder, name: str, **signature: type) -> None:
        super().__init__(module, name, signature)
        self.segments, self.normals = Segments(self), self.scratch.normals.lanes
        self.centre, self.factor = self.scratch.ranked_proposal, self.scratch.ranked_proposal + self.effect_count

    def get_prior_factor(self, rank: Index, other_rank: Index) -> Expr:
        effects = self.segments.effects
        return self.arrays.prior_factor[effects[rank] * self.effect_count + effects[other_rank]]

    def predict_effect(self, rank: Expr, first: Expr, stop: Expr) -> Expr:
        """Return the centre plus the terms of the shared effects, and of the ranks from `first` to `stop`."""
        f, row = self.function, self.factor + rank * self.effect_count
        shared_terms = emit_dot_product(f, row, self.normals, minimum(first, self.segments.shared_count))
        return self.centre[rank] + shared_terms + emit_dot_product(f, row + first, self.normals + first, stop - first)

    def predict_from_prior(self, rank: Expr, first: Expr) -> Expr:
        """Return an effect's prior mean, given the scratch `whitened` values of its segment's earlier ranks."""
        whitened = self.scratch.whitened.lanes
        terms = self.compute_lane_sums(
            lambda k: self.get_prior_factor(rank, first + k) * whitened[first + k], rank - first
        )
        return self.get_typical_input(self.segments.effects[rank]) + terms

    def compute_log_volume_ratio(self, segment: Index) -> Expr:
        """Return the log of the prior's volume over the proposal's."""
        (first, stop), d = self.segments.get_ranks(segment), self.effect_count
        return emit_sum(
            self.function, lambda j: log(self.get_prior_factor(j, j) / self.factor[j * d + j]), stop, first=first
        )

    def locate_candidate(self, candidate: Value) -> Expr:
        """Return a candidate's offset in the scratch arrays, which hold a block for each rank or segment."""
        return convert_to_expr(candidate, "int") * (self.effect_count + 2)


def build_occasion_module() -> ModuleBuilder:
    """`measure_span` and `draw_occasions` are called by their addresses, so other fits need not compile them."""
    module = ModuleBuilder()
    builder = _OccasionBuilder(module, "rank_proposal")
    emit_proposal(builder, builder.centre, builder.segments.effects.__getitem__, widens=True)
    set_effects = _add_effect_update(module)
    evaluate_segments = _add_segment_evaluation(module, set_effects)
    _add_span_measurement(module, builder.function, set_effects, evaluate_segments)
    _add_occasion_draws(module, builder.function, set_effects, evaluate_segments)
    return module


def _add_effect_update(module: ModuleBuilder) -> FunctionBuilder:
    """Set the subject kernel's inputs from the normals. Beyond `span`, the factor is mostly noise, and is omitted."""
    builder = _OccasionBuilder(module, "set_effects", span=int)
    f, segments = builder.function, builder.segments
    with f.emit_for(segments.occasion_count + 2) as segment:
        is_occasion = (segment > 0) & (segment <= segments.occasion_count)
        first = segments.get_ranks(where(is_occasion, maximum(segment - f.scalars["span"] + 1, 1), segment))[0]
        with f.emit_for(*segments.get_ranks(segment)) as rank:
            builder.set_input(segments.effects[rank], builder.predict_effect(rank, first, rank + 1))
    return f


def _add_segment_evaluation(module: ModuleBuilder, set_effects: FunctionBuilder) -> FunctionBuilder:
    """Write the log density of each occasion's rows and effects to `segment_densities`; NaN if the solver failed."""
    builder = _OccasionBuilder(module, "evaluate_segments", span=int)
    f, segments, output = builder.function, builder.segments, builder.scratch.output.lanes
    builder.call_function(set_effects, span=f.scalars["span"])
    builder.compute_log_likelihood(RECORD_DENSITIES)
    with f.emit_for(1, segments.occasion_count + 1) as segment:
        log_density, sd_product = f.create_variable(0.0), f.create_variable(1.0)
        with f.emit_for(*segments.get_rows(segment)) as row:
            log_density.add(output[2 + 2 * row])
            sd_product.set(sd_product.get() * output[3 + 2 * row])
            with f.emit_if(lane_any((sd_product.get() < 1 / _MAX_PRODUCT) | (sd_product.get() > _MAX_PRODUCT))):
                log_density.add(-log(sd_product.get()))
                sd_product.set(1.0)
        first, stop = segments.get_ranks(segment)
        with f.emit_for(first, stop) as rank:
            deviation = builder.get_input(segments.effects[rank]) - builder.predict_from_prior(rank, first)
            builder.scratch.whitened.lanes[rank] = normal = deviation * (1 / builder.get_prior_factor(rank, rank))
            log_density.add(-normal * normal / 2)
        total = log_density.get() - log(sd_product.get())
        builder.scratch.segment_densities.lanes[segment] = where(output[1] == 0, total, math.nan)
    return f


def _add_span_measurement(
    module: ModuleBuilder, rank_proposal: FunctionBuilder, set_effects: FunctionBuilder, evaluate: FunctionBuilder
) -> None:
    """Set `occasion_span` and `covered_effect_count`, from draws that are the same at every call."""
    builder = _OccasionBuilder(module, "measure_span")
    f, segments, arrays = builder.function, builder.segments, builder.arrays
    count, d = segments.occasion_count, builder.effect_count
    arrays.occasion_span[0] = arrays.covered_effect_count[0] = 0.0
    with f.emit_if(count >= MIN_OCCASION_COUNT):
        builder.call_function(rank_proposal)
        builder.reset_inputs()
        with f.emit_for(d) as rank:
            builder.normals[rank] = draw_normal(draw_bits(0, rank, LANE_INDEX))
        builder.call_function(set_effects, span=count)
        distance = builder.compute_lane_sums(lambda rank: builder.normals[rank] ** 2, d)
        log_weight = builder.compute_log_likelihood() + (distance - builder.compute_prior_distance()) / 2
        variance = f.emit_value(lane_sum((log_weight - lane_sum(log_weight) / f.lane_count) ** 2) / f.lane_count)
        span = _find_span(builder, evaluate)
        with f.emit_if((span > 0) & ~(variance < _MIN_JOINT_VARIANCE * span)):
            is_covered = f.create_variable(True, shared=True)
            with f.emit_for(1, count + 1) as segment:
                log_ratio = builder.compute_log_volume_ratio(segment)
                is_covered.set(is_covered.get() & (log_ratio < math.log(_MAX_VOLUME_RATIO)))
            arrays.occasion_span[0] = span
            arrays.covered_effect_count[0] = where(is_covered.get(), d - segments.shared_count, 0)


def _find_span(builder: _OccasionBuilder, evaluate: FunctionBuilder) -> Expr:
    """Return the shortest span that is long enough, or 0. Each lane but the last redraws one occasion of a draw."""
    f, segments, densities = builder.function, builder.segments, builder.scratch.segment_densities.lanes
    count = segments.occasion_count
    redrawn = 1 + convert_to_expr((LANE_INDEX + 0.5) * (count - 1) / DIFFERENCE_LANES, "int")
    with f.emit_for(count + 2) as segment, f.emit_for(*segments.get_ranks(segment)) as rank:
        counter = where((LANE_INDEX < DIFFERENCE_LANES) & (redrawn == segment), LANE_INDEX, -1)
        builder.normals[rank] = where(segment == 0, 0, draw_normal(draw_bits(0, rank, counter)))
    builder.call_function(evaluate, span=1)
    span, max_span = f.create_variable(1, shared=True), minimum(count >> 1, _MAX_SPAN)
    with f.emit_loop():
        omitted = f.create_variable(0.0)
        with f.emit_for(1, count + 1) as segment:
            change = densities[segment] - extract_lane(densities[segment], DIFFERENCE_LANES)
            omitted.add(where(segment >= redrawn + span.get(), change, 0))
        # A lane that failed counts as a change of 1, and so does an outlier.
        variance = lane_sum(where(abs(omitted.get()) < 1, omitted.get() ** 2, 1)) / DIFFERENCE_LANES
        f.break_if((span.get() > max_span) | (variance < _MAX_OMITTED_VARIANCE * span.get()))
        span.add(1)
    return where(span.get() > max_span, 0, span.get())


def _add_candidate_draw(module: ModuleBuilder) -> FunctionBuilder:
    """Draw one segment's normals, and write them and the proposal's log density to the `candidate`'s scratch arrays.

    The density is relative to a normal with the prior's covariance, at its centre. Every coordinate has its own shift,
    so all combinations of candidates have the proposal's distribution. A lane's candidates form a lattice, and so do
    those of all the lanes and rounds.
    """
    builder = _OccasionBuilder(module, "draw_candidate", key=int, round_index=int, segment=int, candidate=int)
    f, d, arrays, scratch = builder.function, builder.effect_count, builder.arrays, builder.scratch
    segment, candidate = f.scalars["segment"], f.scalars["candidate"]
    first, stop = builder.segments.get_ranks(segment)
    is_shared, is_absent = segment == 0, segment > builder.segments.occasion_count
    key = draw_bits(f.scalars["key"], segment, candidate == _PRIOR_CANDIDATE)
    # An odd factor permutes the lanes, so that the errors of different occasions do not align.
    point = arrays.lattice_points.lanes[f.scalars["round_index"]] * where(is_shared, 1, key | 1)
    inner_point = arrays.lattice_points[candidate] + (point >> (_PRIOR_CANDIDATE.bit_length() - 1))
    point = where(is_shared | (candidate == _PRIOR_CANDIDATE), point, inner_point)
    is_prior = f.emit_value(
        where(is_shared, LANE_INDEX >= _FIRST_PRIOR_LANE, candidate == _PRIOR_CANDIDATE) | is_absent
    )
    log_logistic, log_prior, log_normal = (f.create_variable(0.0) for _ in range(3))
    with f.emit_for(first, stop) as rank:
        # Every third generator differs from the one before in its lowest bits, which a lane's few points depend on.
        generator = arrays.lattice_generators[where(is_shared, rank, 3 * (rank - first) % (d + 2))]
        position = point * generator + draw_bits(key, rank)
        bits = f.emit_value(where(is_shared, (position ^ -(position >> 63)) << 1, position))
        mean, prior_mean = builder.predict_effect(rank, first, rank), builder.predict_from_prior(rank, first)
        scale, prior_scale = builder.factor[rank * d + rank], builder.get_prior_factor(rank, rank)
        uniform = draw_uniform(bits)
        logit = f.create_variable(log(uniform / (1 - uniform)))
        with f.emit_if(lane_any(is_prior)):
            from_prior = (prior_mean - mean + prior_scale * draw_normal(bits)) / (scale * _LOGISTIC_SCALE)
            logit.set(where(is_prior, from_prior, logit.get()))
        log_logistic.add(logit.get() - 2 * softplus(logit.get()) + math.log(math.sqrt(2 * math.pi) / _LOGISTIC_SCALE))
        normal = _LOGISTIC_SCALE * logit.get()
        builder.normals[rank] = scratch.candidates.lanes[builder.locate_candidate(candidate) + rank] = normal
        scratch.whitened.lanes[rank] = whitened = (mean - prior_mean + scale * normal) * (1 / prior_scale)
        log_prior.add(-whitened * whitened / 2)
        log_normal.add(-normal * normal / 2)
    log_ratio = builder.compute_log_volume_ratio(segment)
    fraction = where(is_shared, 1 - _FIRST_PRIOR_LANE / f.lane_count, 1 / CANDIDATE_COUNT)
    adapted, prior = log_logistic.get() + log_ratio + log(1 - fraction), log_prior.get() + log(fraction)
    log_proposal = where(is_absent, log_prior.get(), adapted + softplus(prior - adapted))
    scratch.candidate_densities.lanes[builder.locate_candidate(candidate) + segment] = log_proposal
    controls, control = scratch.segment_controls.lanes, exp(log_normal.get() + log_ratio - log_proposal)
    controls[segment] = where(candidate == 0, 0, controls[segment]) + control
    return f


def _add_occasion_draws(
    module: ModuleBuilder, rank_proposal: FunctionBuilder, set_effects: FunctionBuilder, evaluate: FunctionBuilder
) -> None:
    """As `add_weighted_draws` for a lattice of `block_count` blocks, but fill only as many as the summary says."""
    draw_candidate = _add_candidate_draw(module)
    builder = _OccasionBuilder(module, "draw_occasions", **OCCASION_DRAW_ARGUMENTS)
    f, d, scratch, segments = builder.function, builder.effect_count, builder.scratch, builder.segments
    span, count = convert_to_expr(builder.arrays.occasion_span[0], "int"), segments.occasion_count
    round_count = maximum(f.scalars["block_count"] // _BLOCKS_PER_ROUND, 1)
    # The longer the span, the more of the variance arises when candidates are combined.
    combination_count = convert_to_expr(1, "int") << minimum(span, 3)
    builder.call_function(rank_proposal)
    builder.reset_inputs()
    control_sum, max_log_weight = f.create_variable(0.0), f.create_variable(-math.inf)
    with f.emit_for(round_count) as round_index:
        arguments = {"key": f.scalars["key"], "round_index": round_index}
        for segment in (convert_to_expr(0, "int"), count + 1):
            builder.call_function(draw_candidate, segment=segment, candidate=0, **arguments)
        with f.emit_for(CANDIDATE_COUNT) as candidate, f.emit_for(span) as phase:
            with f.emit_for(1, count + 1) as segment:
                with f.emit_if(segment % span == phase):
                    builder.call_function(draw_candidate, segment=segment, candidate=candidate, **arguments)
                with f.emit_else(), f.emit_for(*segments.get_ranks(segment)) as rank:
                    builder.normals[rank] = 0.0
            builder.call_function(evaluate, span=span)
            builder.count_draws()
            with f.emit_for(1, count + 1) as segment, f.emit_if(segment % span == phase):
                densities, length = scratch.segment_densities.lanes + segment, minimum(span, count + 1 - segment)
                index = builder.locate_candidate(candidate) + segment
                log_density = builder.compute_lane_sums(densities.__getitem__, length)
                scratch.candidate_weights.lanes[index] = log_density - scratch.candidate_densities.lanes[index]
        # The weight that the lane would have, were the conditional distribution the proposal's normal.
        control = f.create_variable(scratch.segment_controls.lanes[0])
        with f.emit_for(1, count + 1) as segment:
            _normalise_candidates(builder, segment)
            control.set(control.get() * scratch.segment_controls.lanes[segment] * (1 / CANDIDATE_COUNT))
        control_sum.add(control.get())

        with f.emit_for(combination_count) as combination:
            densities, block = scratch.candidate_densities.lanes, round_index * combination_count + combination
            log_proposal = f.create_variable(densities[0] + densities[count + 1])
            with f.emit_for(1, count + 1) as segment:
                offset = draw_uniform(draw_bits(f.scalars["key"], -2 - round_index, segment, LANE_INDEX))
                quantile = offset + combination / combination_count
                log_proposal.add(_select_candidate(builder, segment, where(quantile < 1, quantile, quantile - 1)))
            builder.call_function(set_effects, span=span)
            with f.emit_for(d) as j:
                scratch.draws.lanes[block * d + j] = builder.get_input(j)
            log_likelihood = builder.compute_log_likelihood()
            builder.count_draws()
            log_weight = log_likelihood - builder.compute_prior_distance() / 2 - log_proposal.get()
            log_weight = where(log_weight > -math.inf, log_weight, -math.inf)
            scratch.log_likelihoods.lanes[block], scratch.weights.lanes[block] = log_likelihood, log_weight
            max_log_weight.set(maximum(max_log_weight.get(), log_weight))
    control_variate = lane_sum(control_sum.get()) / (round_count * f.lane_count)
    emit_weight_normalisation(builder, round_count * combination_count, max_log_weight.get(), control_variate)


def _normalise_candidates(builder: _OccasionBuilder, segment: Expr) -> None:
    """Replace the log weights of a segment's candidates by their probabilities of selection."""
    f, weights = builder.function, builder.scratch.candidate_weights.lanes + segment
    offset, total = f.create_variable(-math.inf), f.create_variable(0.0)
    with f.emit_for(CANDIDATE_COUNT) as candidate:
        log_weight = weights[builder.locate_candidate(candidate)]
        offset.set(where(is_finite(log_weight), maximum(offset.get(), log_weight), offset.get()))
    with f.emit_for(CANDIDATE_COUNT) as candidate:
        index = builder.locate_candidate(candidate)
        weights[index] = weight = where(is_finite(weights[index]), exp(weights[index] - offset.get()), _FAILED_WEIGHT)
        total.add(weight)
    inverse_total = f.emit_value(1 / total.get())
    with f.emit_for(CANDIDATE_COUNT) as candidate:
        index = builder.locate_candidate(candidate)
        weights[index] = weights[index] * inverse_total


def _select_candidate(builder: _OccasionBuilder, segment: Expr, quantile: Expr) -> Expr:
    """Set a segment's normals to those of the candidate at `quantile`, and return the log of its effective density."""
    f, scratch, quantile = builder.function, builder.scratch, builder.function.emit_value(quantile * (1 - 1e-12))
    cumulative, probability, log_density = (f.create_variable(0.0) for _ in range(3))
    with f.emit_for(CANDIDATE_COUNT) as candidate:
        offset, is_reached = builder.locate_candidate(candidate), f.emit_value(cumulative.get() <= quantile)
        weight = scratch.candidate_weights.lanes[offset + segment]
        cumulative.add(weight)
        probability.set(where(is_reached, weight, probability.get()))
        log_density.set(where(is_reached, scratch.candidate_densities.lanes[offset + segment], log_density.get()))
        with f.emit_for(*builder.segments.get_ranks(segment)) as rank:
            builder.normals[rank] = where(is_reached, scratch.candidates.lanes[offset + rank], builder.normals[rank])
    return log_density.get() + log(CANDIDATE_COUNT * probability.get())
