//! From a script's flags and a new layout to the flags that the script must pass.
//!
//! The book of rules decides. This adds what only a script has: values that are unknown, or derived.

use profile_agent_core::job::{
    Cluster, Dimension, Illegal, Layout, MAX_DEVICES, MAX_GLOBAL_BATCH, ModelSizes, Workload,
};
use profile_agent_core::trainers::{
    Arguments, CONTEXT_TUNING_FLAGS, Change, Flag, Role, Rulebook, Settled, flag, stating_flag,
};

use super::Script;
use super::dialect::Dialect;
use super::flags::Values;

#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    /// None keeps the script's.
    pub global_batch_size: Option<u32>,
    /// None keeps the script's.
    pub seq_length: Option<u32>,
    /// The devices to check the layout against. None takes the launcher's, which are never rewritten.
    pub devices: Option<u32>,
    /// None writes what all the trainers accept that the script may be for.
    pub dialect: Option<Dialect>,
    /// Also do as Tinker's scripts do: set `--overlap-grad-reduce`, list the layers of equal stages, and
    /// drop `--overlap-param-gather` and unused context-parallel flags.
    pub like_tinker: bool,
}

/// What a rewrite must arrive at, and what the user should hear about it.
pub struct Plan {
    pub values: Values,
    pub variables: Vec<(&'static str, &'static str)>,
    pub notes: Vec<String>,
}

impl Plan {
    /// `own` is the script's layout.
    pub fn new(
        script: &Script,
        own: &Layout,
        layout: &Layout,
        options: &ApplyOptions,
    ) -> Result<Self, Illegal> {
        let mut notes = Vec::new();
        let mut values = script.flags.values();
        // A flag whose value is unknown may still have to go, so those are in here too.
        let named = script.flags.uses.iter().filter(|used| !used.name.is_empty());
        let old = Arguments::from_pairs(named.map(|used| (&used.name, used.value())));
        let mut arguments = old.clone();
        arguments.set_trainers(
            options.dialect.map_or(script.trainers(), |dialect| dialect.narrow(script.trainers())),
        );
        let mut derived = script.derived_values(layout);
        for (flag, value) in &derived {
            arguments.set(*flag, value);
        }
        let devices = options.devices.or(script.devices());
        if devices.is_none() {
            notes.push("the number of devices is unknown, so the layout was not checked against it".into());
        }
        keep_global_batch(&mut arguments, own, layout, devices.is_some(), options, &mut notes);

        let mut model = script.model();
        if let Some(length) = options.seq_length.filter(|length| Some(*length) != model.seq_length) {
            arguments.set_seq_length(length);
            model.seq_length = Some(length);
        }
        let job = job_to_check(model, arguments, layout, devices);
        let mut settled = rulebook(&job, options).draft(layout)?.finish();
        if options.like_tinker {
            add_tinkers_habits(&mut settled);
        }
        derived.retain(|(flag, value)| settled.job.arguments.count(*flag) == Some(*value));
        notes.extend(
            derived.iter().map(|(flag, value)| format!("{flag} follows the layout, and is now {value}")),
        );
        notes.extend(settled.changes.iter().map(|change| as_spelled(change, &old).to_string()));

        let new = &settled.job.arguments;
        values.retain(|name, _| name.is_empty() || new.iter().any(|(kept, _)| kept == name));
        values.extend(new.iter().map(|(name, value)| (name.to_owned(), value.to_owned())));
        Ok(Self { values, variables: settled.variables, notes })
    }
}

fn rulebook<'a>(job: &'a Workload, options: &ApplyOptions) -> Rulebook<'a> {
    let rules = Rulebook::of(job);
    if options.like_tinker { rules.always_listing_layers() } else { rules }
}

/// The change with its flag under the name that the script has for it.
fn as_spelled(change: &Change, arguments: &Arguments) -> Change {
    let mut change = change.clone();
    if let Change::Dropped { flag, .. } | Change::Set { flag, .. } = &mut change {
        *flag = arguments.name_of(*flag).unwrap_or(*flag);
    }
    change
}

fn keep_global_batch(
    arguments: &mut Arguments,
    old: &Layout,
    new: &Layout,
    knows_devices: bool,
    options: &ApplyOptions,
    notes: &mut Vec<String>,
) {
    if let Some(size) = options.global_batch_size {
        return arguments.set(flag::GLOBAL_BATCH_SIZE, size);
    }
    let is_stated = arguments.has(flag::GLOBAL_BATCH_SIZE) || arguments.has(flag::STEP_BATCH_SIZE_SCHEDULE);
    if is_stated || (old.tp, old.pp, old.cp, old.mbs) == (new.tp, new.pp, new.cp, new.mbs) {
        return;
    }
    // Left out, it is one micro-batch for each replica, and would change with the layout.
    match knows_devices {
        true => arguments.set(flag::GLOBAL_BATCH_SIZE, old.dp.saturating_mul(old.mbs)),
        false => notes
            .push(format!("without {}, the global batch changes with the layout", flag::GLOBAL_BATCH_SIZE)),
    }
}

/// Where the devices or the global batch are unknown, they get values that break no rule.
fn job_to_check(model: ModelSizes, arguments: Arguments, layout: &Layout, devices: Option<u32>) -> Workload {
    let product = |sizes: &[u32]| sizes.iter().fold(1u32, |all, size| all.saturating_mul(*size).max(1));
    let takes_devices =
        |size: &Dimension| size.divides_the_job() && !matches!(size, Dimension::Vpp | Dimension::Dp);
    let mut sizes: Vec<u32> = Dimension::sizes().filter(takes_devices).map(|size| layout.get(size)).collect();
    sizes.extend(arguments.expert_tp());
    let enough_devices = product(&sizes).min(MAX_DEVICES);
    let all = devices.unwrap_or(enough_devices);
    let group = arguments.count(flag::MICROBATCH_GROUP_SIZE_PER_VIRTUAL_PIPELINE_STAGE).unwrap_or(1);
    let replicas = all / product(&[layout.tp, layout.pp, layout.cp]);
    let one_round = product(&[replicas, layout.mbs]);
    let batch = match (devices, arguments.global_batch_size()) {
        (Some(_), Some(stated)) => stated,
        (Some(_), None) if !arguments.has(flag::STEP_BATCH_SIZE_SCHEDULE) => one_round,
        _ => product(&[one_round, layout.pp, group, 2]).min(MAX_GLOBAL_BATCH),
    };
    Workload {
        model,
        cluster: Cluster { devices: all, devices_per_node: all },
        global_batch_size: batch,
        arguments,
    }
}

fn add_tinkers_habits(settled: &mut Settled) {
    let Settled { job, layout, changes, .. } = settled;
    let arguments = &mut job.arguments;
    state_main_sizes(arguments, layout);
    let mut unwanted = vec![flag::OVERLAP_PARAM_GATHER, flag::OVERLAP_PARAM_GATHER_WITH_OPTIMIZER_STEP];
    if layout.cp == 1 {
        unwanted.push(flag::CONTEXT_PARALLEL_SIZE);
        unwanted.extend(CONTEXT_TUNING_FLAGS);
    }
    for flag in unwanted {
        if arguments.remove(flag).is_some() {
            changes.push(Change::Dropped { flag, reason: "Tinker's layouts run without it".into() });
        }
    }
    // The trainer refuses the overlap beside these two.
    if !arguments.is(flag::SCHEDULES_METHOD, "dualpipev") && !arguments.has(flag::MOE_FB_OVERLAP) {
        arguments.set(flag::OVERLAP_GRAD_REDUCE, "");
    }
}

/// States these sizes even where they are 1.
fn state_main_sizes(arguments: &mut Arguments, layout: &Layout) {
    for dimension in [Dimension::Tp, Dimension::Pp, Dimension::Mbs] {
        if let Some(flag) = stating_flag(dimension) {
            arguments.set(flag, layout.get(dimension));
        }
    }
}

/// A layout's flags where there is no script to rewrite, each with its value: `--micro-batch-size 2`.
/// `layers` may be left out when the layout lists them.
pub fn layout_flags(
    layout: &Layout,
    layers: Option<u32>,
    options: &ApplyOptions,
) -> Result<Vec<String>, Illegal> {
    let mut arguments = Arguments::default();
    if let Some(dialect) = options.dialect {
        arguments.set_trainers(dialect.narrow(arguments.trainers()));
    }
    let job =
        job_to_check(ModelSizes { num_layers: layers, ..ModelSizes::default() }, arguments, layout, None);
    let mut settled = rulebook(&job, options).state(layout)?.finish();
    state_main_sizes(&mut settled.job.arguments, layout);
    if options.like_tinker {
        add_tinkers_habits(&mut settled);
    }
    if let Some(size) = options.global_batch_size {
        settled.job.arguments.set(flag::GLOBAL_BATCH_SIZE, size);
    }
    Ok(spelled(settled.job.arguments.iter()))
}

/// The flags of a settled job that state its layout or are added to it, each with its value.
pub fn settled_layout_flags(settled: &Settled) -> Vec<String> {
    let mut arguments = settled.job.arguments.clone();
    state_main_sizes(&mut arguments, &settled.layout);
    // No-op layers are counted among the layers.
    let is_padded = arguments.has(flag::NOOP_LAYERS);
    let states_layout = |flag: Flag| match flag.usual() {
        flag::GLOBAL_BATCH_SIZE => false,
        flag::NUM_LAYERS => is_padded,
        usual => usual.role() == Role::Layout || settled.switches.mentions(usual.name()),
    };
    spelled(arguments.iter().filter(|(name, _)| Flag::named(name).is_some_and(states_layout)))
}

/// All the flags of a settled job, each with its value, for a job that has no script.
pub fn settled_flags(settled: &Settled) -> Vec<String> {
    let mut arguments = settled.job.arguments.clone();
    state_main_sizes(&mut arguments, &settled.layout);
    arguments.set(flag::GLOBAL_BATCH_SIZE, settled.job.global_batch_size);
    spelled(arguments.iter())
}

/// As a shell would need them, with the sizes first.
fn spelled<'a>(flags: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let sizes = [Dimension::Tp, Dimension::Pp, Dimension::Ep, Dimension::Cp, Dimension::Mbs];
    let first: Vec<Flag> =
        sizes.into_iter().filter_map(stating_flag).chain([flag::GLOBAL_BATCH_SIZE]).collect();
    let mut flags: Vec<_> = flags.collect();
    flags.sort_by_key(|(name, _)| {
        (first.iter().position(|flag| flag.name() == *name).unwrap_or(first.len()), *name)
    });
    let spell = |(name, value): (&str, &str)| match value {
        "" => name.to_owned(),
        _ if value.contains(['|', '(']) => format!("{name} '{value}'"),
        _ => format!("{name} {value}"),
    };
    flags.into_iter().map(spell).collect()
}

/// [`layout_flags`] as a shell fragment that sets `LAYOUT_ARGS`, for a script to source.
pub fn layout_fragment(
    layout: &Layout,
    layers: Option<u32>,
    options: &ApplyOptions,
) -> Result<String, Illegal> {
    Ok(fragment(&layout_flags(layout, layers, options)?))
}

/// These flags as a shell fragment that sets `LAYOUT_ARGS`.
pub fn fragment(flags: &[String]) -> String {
    let lines: String = flags.iter().map(|flag| format!("    {flag} \\\n")).collect();
    // Quotes inside a variable would reach the program as text.
    format!("LAYOUT_ARGS=\"\n{}\"\n", lines.replace('\'', ""))
}
