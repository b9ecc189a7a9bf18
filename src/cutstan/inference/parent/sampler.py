"""Samples a stage without inputs: warm-up, trials that choose the kernel and the thinning, then the draws."""

from math import ceil, log, pi, sqrt

import numpy as np

from cutstan.execution.draw_table import Block
from cutstan.execution.scheduler import TaskCoroutine, run_tasks
from cutstan.inference import _sampler, thresholds
from cutstan.inference.config import NO_INPUTS, AdaptationConfig, ChainConfig, InitializationStrategy, KernelConfig
from cutstan.inference.geometry.funnels import is_right_skewed, select_scale_moves
from cutstan.inference.geometry.improper import IMPROPER_ADVICE
from cutstan.inference.geometry.modes import fit_pooled_metric
from cutstan.inference.operations import CalibrateStepSize, RunChain
from cutstan.inference.parent.chains import Chains, ParentTuning, run_chains
from cutstan.inference.parent.warmup import ParentGeometry, warm_up_parent
from cutstan.inference.stage import StageContext, to_finite_or_none

_Trial = tuple[ParentTuning, Chains]


def sample_parent(stage: StageContext) -> TaskCoroutine[list[Block]]:
    return _ParentSampler(stage).sample()


class _ParentSampler:
    def __init__(self, stage: StageContext) -> None:
        self.stage, self.run, self.options = stage, stage.run, stage.options
        self.lengths = stage.run.settings.upstream_lengths
        self.chain_count, self.draw_count = len(self.lengths), sum(self.lengths)
        min_length, max_length = thresholds.TRIAL_LENGTH_RANGE
        self.trial_length = min(
            max(self.lengths[0] // 8, thresholds.MIN_TRIAL_DRAWS // self.chain_count, min_length), max_length
        )
        self.is_long_enough_to_diagnose = self.lengths[-1] >= thresholds.MIN_DIAGNOSED_LENGTH

    def sample(self) -> TaskCoroutine[list[Block]]:
        """Starts again from warm-up for as long as the adaptation can be escalated and needs to be."""
        adaptation = AdaptationConfig.from_options(self.options, thresholds.WARMUP_ITERATIONS)
        adaptation = adaptation._replace(may_end_early=self.options.iter_warmup is None)
        while True:
            label = self.run.make_label("warmup")
            self.run.begin_phase("warm-up")
            geometry = yield from warm_up_parent(self.stage, label, self.chain_count, adaptation)
            tuning = yield from self.tune_nuts(label, geometry, adaptation)
            jump_trial = yield from self.try_mode_jumps(geometry, tuning)
            tuning, trial = jump_trial or (yield from self.choose_kernel(geometry, tuning))
            escalated = self.escalate_adaptation(adaptation, trial)
            if escalated == adaptation:
                chains = yield from self.sample_thinned(geometry, tuning, trial)
                if chains.has_excess_divergences(self.draw_count):
                    escalated = self.escalate_adaptation(adaptation, chains)
                if escalated == adaptation:
                    self.write_report(geometry, tuning.config, chains)
                    self.check_convergence(geometry, tuning.config, chains)
                    self.check_mixing(chains if self.is_long_enough_to_diagnose else trial)
                    return chains.blocks
            adaptation = escalated

    def escalate_adaptation(self, adaptation: AdaptationConfig, chains: Chains) -> AdaptationConfig:
        diverges = chains.has_excess_divergences(self.draw_count)
        if diverges and self.options.adapt_delta is None:
            high, highest = thresholds.ESCALATED_TARGET_ACCEPTS
            adaptation = adaptation._replace(target_accept=high if adaptation.target_accept < high else highest)
        if (chains.relative_ess < thresholds.POOR_RELATIVE_ESS or diverges) and self.options.iter_warmup is None:
            adaptation = adaptation._replace(iterations=thresholds.LONG_WARMUP_ITERATIONS, may_end_early=False)
        return adaptation

    def tune_nuts(
        self, label: str, geometry: ParentGeometry, adaptation: AdaptationConfig
    ) -> TaskCoroutine[ParentTuning]:
        """One metric and one step size for all chains."""
        stage, modes = geometry.stage, geometry.modes
        # Every mode gets a chain before any gets two, so that R-hat shows it if they cannot mix.
        chains = [mode[k] for k in range(max(map(len, modes))) for mode in modes if k < len(mode)]
        metric = fit_pooled_metric(chains, adaptation.metric)
        points = [chains[k % len(chains)].points[:, -1:] for k in range(self.chain_count)]
        iterations = max(adaptation.iterations // 6, thresholds.MIN_CALIBRATION_TRANSITIONS // self.chain_count)
        short_adaptation = adaptation._replace(iterations=iterations)
        calibrations = yield from run_tasks(
            stage.make_task(f"{label}-step{k}", CalibrateStepSize(NO_INPUTS, point, metric, short_adaptation))
            for k, point in enumerate(points)
        )
        step_size = float(np.exp(np.mean(np.log([calibration.step_size for calibration in calibrations]))))
        scale_moves = yield from select_scale_moves(
            stage, label, chains, np.empty((0, len(chains))), geometry.funnels, thresholds.PARENT_MIN_JUMP_RATIO
        )
        nuts = KernelConfig(step_size, max_depth=adaptation.max_depth, scale_moves=scale_moves)
        predictor = _sampler.fit_predictor(NO_INPUTS, points[0], 1)
        config = ChainConfig(InitializationStrategy.PILOT, metric, predictor, nuts, nuts, adaptation, stage.inits)
        mean_steps = sum(calibration.mean_steps for calibration in calibrations) / self.chain_count
        return ParentTuning(stage, config, mean_steps, [calibration.final_points[:, 0] for calibration in calibrations])

    def try_mode_jumps(self, geometry: ParentGeometry, tuning: ParentTuning) -> TaskCoroutine[_Trial | None]:
        """Jumps give each mode its true weight, where chains that stay in one would give it an arbitrary weight."""
        if not 1 < len(geometry.modes) <= thresholds.MAX_MODE_COUNT:
            return None
        config = tuning.config._replace(
            initialization=InitializationStrategy.MODE_MIXTURE,
            mode_initial_points=np.column_stack([mode[0].points.mean(axis=1) for mode in geometry.modes]),
        )
        nuts = KernelConfig.for_laplace_metric(self.stage.dimension, config.adaptation)
        tuning = tuning._replace(config=config).with_nuts_only(nuts)
        trial = yield from run_chains(tuning, self.trial_length)
        return (tuning, trial) if trial.relative_ess > thresholds.POOR_RELATIVE_ESS else None

    def choose_kernel(self, geometry: ParentGeometry, tuning: ParentTuning) -> TaskCoroutine[_Trial]:
        """Whichever of NUTS and HMC gives more ESS per gradient in a trial. NUTS, if the user has set its options."""
        allows_hmc = not (self.options.adapt_delta or self.options.max_treedepth)
        if allows_hmc and (quarter_period := (yield from self.try_quarter_period_hmc(geometry, tuning))):
            trial = yield from run_chains(quarter_period, self.trial_length)
            if trial.relative_ess > thresholds.TARGET_RELATIVE_ESS and not trial.divergence_count:
                return quarter_period, trial
        trial = yield from run_chains(tuning, self.trial_length)
        if allows_hmc and trial.relative_ess > thresholds.MIN_HMC_TRIAL_RELATIVE_ESS and not trial.divergence_count:
            hmc = tuning.with_kernel(tuning.config.nuts_kernel.to_jittered_hmc(tuning.mean_steps))
            hmc = hmc._replace(mean_steps=tuning.mean_steps * thresholds.HMC_RELATIVE_STEPS)
            hmc_trial = yield from run_chains(hmc, self.trial_length)
            min_efficiency = thresholds.MIN_HMC_EFFICIENCY * trial.relative_ess / trial.gradient_count
            if hmc_trial.relative_ess / hmc_trial.gradient_count > min_efficiency and not hmc_trial.divergence_count:
                return hmc, hmc_trial
        return tuning, trial

    def try_quarter_period_hmc(
        self, geometry: ParentGeometry, tuning: ParentTuning
    ) -> TaskCoroutine[ParentTuning | None]:
        """Where the posterior is near a Gaussian, a few steps give a draw as good as NUTS does."""
        label, nuts = self.run.make_label("quarter-period"), tuning.config.nuts_kernel
        if (
            nuts.step_size < thresholds.PARENT_QUARTER_PERIOD_MIN_STEP_SIZE
            or nuts.scale_moves
            or is_right_skewed(geometry.modes[0])
        ):
            return None
        min_length, max_length = thresholds.ACCEPT_TRIAL_LENGTH_RANGE
        length = max(self.draw_count // 200, thresholds.MIN_CALIBRATION_TRANSITIONS // self.chain_count, min_length)
        rows = range(min(length, max_length))
        for steps in thresholds.PARENT_QUARTER_PERIOD_STEPS:
            if steps > tuning.mean_steps or steps * nuts.step_size < thresholds.PARENT_QUARTER_PERIOD_MIN_TIME:
                continue
            integration_time = pi / 2 + thresholds.PARENT_QUARTER_PERIOD_EXTRA_TIMES[steps > 1]
            hmc = tuning.with_kernel(KernelConfig.for_quarter_period(steps, integration_time))
            segments = yield from run_tasks(
                tuning.stage.make_task(f"{label}-{steps}-{k}", RunChain(hmc.config, point, rows, 1))
                for k, point in enumerate(tuning.initial_points)
            )
            accept_sum = sum(segment.accept_sum for segment in segments)
            if accept_sum > thresholds.PARENT_QUARTER_PERIOD_MIN_ACCEPT * len(rows) * len(segments):
                return hmc._replace(mean_steps=steps)
        return None

    def sample_thinned(self, geometry: ParentGeometry, tuning: ParentTuning, trial: Chains) -> TaskCoroutine[Chains]:
        """The final draws, repeated with more thinning until they mix or cost too much."""
        fixed_thin = self.options.thin
        max_thin = max(1, min(thresholds.MAX_THIN, int(thresholds.PARENT_MAX_GRADIENTS_PER_DRAW / tuning.mean_steps)))
        tuning = tuning._replace(initial_points=trial.final_points)
        # A trial with a small ESS cannot tell how slowly the chains mix, so a thinned one follows.
        is_trial_cheap = self.draw_count > 3 * trial.draw_count
        min_relative_ess = thresholds.MIN_RELATIVE_ESS if is_trial_cheap else thresholds.POOR_RELATIVE_ESS
        if not fixed_thin and max_thin > 1 and trial.relative_ess < min_relative_ess:
            trial_thin = min(
                max_thin, thresholds.MAX_TRIAL_THIN, ceil(thresholds.TARGET_RELATIVE_ESS / trial.relative_ess)
            )
            trial = yield from run_chains(tuning.with_thin(trial_thin), self.trial_length)
            tuning = tuning._replace(initial_points=trial.final_points)
        thin = min(_choose_thin(trial, tuning.mean_steps, geometry.is_right_skewed), max_thin)
        if trial.max_r_hat > thresholds.UNMIXED_R_HAT:  # no thinning would help, so finish quickly and report it
            nuts = tuning.config.nuts_kernel._replace(
                max_depth=self.options.max_treedepth or thresholds.UNMIXED_MAX_DEPTH
            )
            tuning, thin, max_thin = tuning.with_nuts_only(nuts), 1, 1
        while True:
            chains = yield from run_chains(tuning.with_thin(fixed_thin or thin))
            has_mixed = chains.relative_ess >= thresholds.MIN_RELATIVE_ESS and chains.max_r_hat <= chains.r_hat_limit
            can_thin_more = not fixed_thin and 2 * thin <= max_thin and self.is_long_enough_to_diagnose
            if has_mixed or not can_thin_more or chains.max_r_hat > thresholds.UNMIXED_R_HAT:
                return chains
            growth = min(max(2, ceil(thresholds.TARGET_RELATIVE_ESS / chains.relative_ess)), thresholds.MAX_THIN_GROWTH)
            thin = min(thin * growth, max_thin)

    def write_report(self, geometry: ParentGeometry, config: ChainConfig, chains: Chains) -> None:
        name = ("HMC and " if config.kernel.steps else "") + config.nuts_kernel.report_name
        self.run.report |= {
            "method": name + (", mode jumps" if config.initialization == InitializationStrategy.MODE_MIXTURE else ""),
            "metric": _sampler.get_metric_kind(config.metric),
            "step_size": config.nuts_kernel.step_size,
            "warped": geometry.stage.is_transformed,
            "iter_warmup": max(chain.iterations for mode in geometry.modes for chain in mode),
            "adapt_delta": config.adaptation.target_accept,
            "thin": chains.thin,
            "divergences": chains.divergence_count,
            "treedepth_hits": chains.max_treedepth_count,
            "e_bfmi": to_finite_or_none(chains.e_bfmi),
            "r_hat": to_finite_or_none(np.fmax.reduce(chains.r_hat[:-1])),
            "ess_bulk": to_finite_or_none(np.fmin.reduce(chains.ess_bulk[:-1])),
            "ess_tail": to_finite_or_none(np.fmin.reduce(chains.ess_tail[:-1])),
        }

    def check_convergence(self, geometry: ParentGeometry, config: ChainConfig, chains: Chains) -> None:
        run, mode_count = self.run, len(geometry.modes)
        if chains.has_excess_divergences(self.draw_count):
            run.add_failure(
                "",
                f"{chains.divergence_count} transitions diverged, so part of the posterior may be missing.",
                "Try a non-centred parameterisation, firmer priors on scales, or a higher adapt_delta.",
            )
        if chains.overflowed_outputs:
            problem = "its draws reach the limits of floating point, so the posterior may be improper."
            run.add_failure(run.get_output_name(chains.overflowed_outputs), problem, IMPROPER_ADVICE)
        if mode_count > self.chain_count and config.initialization != InitializationStrategy.MODE_MIXTURE:
            problem = f"it has {mode_count} or more separate modes, whose weights its chains cannot estimate."
            run.add_failure("", problem, "Order the components of a mixture, or choose one mode with inits.")

    def check_mixing(self, chains: Chains) -> None:
        run = self.run
        advice = "Try a longer iter_warmup, more thin, a higher max_treedepth or another parameterisation."
        if np.isnan(chains.r_hat).all():
            run.add_failure("", "no chain moved.", advice)
        elif chains.max_r_hat > chains.r_hat_limit:
            run.add_failure(
                run.get_output_name([int(np.argmax(np.nan_to_num(chains.r_hat[:-1])))]),
                f"the chains disagree (R-hat {chains.max_r_hat:.3f}). It may be improper, or have several modes.",
                f"{advice} {IMPROPER_ADVICE}",
            )
        elif chains.relative_ess < min(thresholds.FAILING_RELATIVE_ESS, thresholds.MIN_ESS / chains.draw_count):
            ess = chains.relative_ess * chains.draw_count
            run.add_failure(
                run.get_output_name([int(np.argmin(np.nan_to_num(chains.ess_bulk[:-1], nan=np.inf)))]),
                f"{chains.draw_count} draws have an effective sample size of only {ess:.0f}.",
                advice,
            )


def _choose_thin(trial: Chains, mean_steps: float, is_skewed: bool) -> int:
    """Children cost the same for every upstream draw, so nearly independent ones are worth having if they are cheap."""
    max_autocorrelation_time = trial.thin / trial.relative_ess
    selection_bias = 1 + thresholds.ESS_SELECTION_BIAS * sqrt(2 * log(len(trial.r_hat)) / trial.draw_count)
    autocorrelation_time = max_autocorrelation_time / selection_bias
    # A long upper tail mixes more slowly than its ranks show, even under a transform.
    is_slow = autocorrelation_time > 2 or (mean_steps < thresholds.SHORT_TRAJECTORY_STEPS and is_skewed)
    ideal_thin = round(
        autocorrelation_time * (thresholds.THIN_SAFETY_FACTOR if is_slow else thresholds.FAST_MIXING_THIN_FACTOR)
    )
    cheap_thin = min(ideal_thin, int(thresholds.CHEAP_GRADIENTS_PER_DRAW / mean_steps))
    return max(cheap_thin, ceil(thresholds.MIN_THIN_PER_AUTOCORRELATION_TIME * max_autocorrelation_time))
