//! The job that a running trainer is at work on, from the raw values that the agent finds in its process.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::arguments::are_equal;
use super::table::{Flag, Kind, Role, flag};
use crate::job::{Arguments, Dimension, Layout, ModelSizes, Trainer, Trainers};

/// What `arguments.py` reads. It may hold paths and secrets, so it is never stored.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RunningTrainer {
    /// The words after the program's name.
    pub command_line: Vec<String>,
    /// Megatron-LM's parsed arguments, after its checks. A job on Megatron-Core alone has none.
    pub arguments: Option<Map<String, Value>>,
    /// The fields of the model's configuration, and of its data-parallel wrapper's.
    pub config: Map<String, Value>,
    /// The sizes of the process groups, by the keys of their dimensions.
    pub groups: BTreeMap<String, u32>,
    /// None where the job failed before it had built one.
    pub model: Option<BuiltModel>,
    /// The trainer's packages that are imported, with their versions.
    pub packages: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct BuiltModel {
    pub vocab_size: Option<u32>,
    pub share_embeddings_and_output_weights: Option<bool>,
    /// The classes of its modules, and their base classes.
    pub classes: Vec<String>,
}

/// A running job, with nothing in it that a capture may not keep.
#[derive(Clone, Debug)]
pub struct RunningJob {
    pub model: ModelSizes,
    /// An `mbs` of 0 is unknown.
    pub layout: Layout,
    pub global_batch_size: Option<u32>,
    /// The flags of the command line that bear on cost. None where the trainer got its values another way.
    pub passed: Option<Arguments>,
    /// Flags that nobody passed, for values that the program has set in its own code.
    pub implied: Arguments,
    pub trainers: Trainers,
}

impl RunningTrainer {
    pub fn job(&self) -> RunningJob {
        let passed = self.passed();
        let trainers = self.trainers();
        let mut in_force = self.in_force(passed.clone().unwrap_or_default());
        in_force.set_trainers(trainers);
        let layout = self.layout(&in_force);
        RunningJob {
            model: self.model(&in_force, passed.as_ref(), &layout),
            global_batch_size: in_force.global_batch_size(),
            implied: implied(&in_force, passed.as_ref(), &layout),
            passed,
            layout,
            trainers,
        }
    }

    /// A program on Megatron-Core has a parser of its own, and a Ray worker the command line of Ray.
    fn passed(&self) -> Option<Arguments> {
        self.arguments.as_ref()?;
        let passed = Arguments::from_command_line(&self.command_line).for_capture();
        let states_the_job = passed.flags().any(|(flag, _)| matches!(flag.role(), Role::Layout | Role::Size));
        states_the_job.then_some(passed)
    }

    fn trainers(&self) -> Trainers {
        let parses =
            |flag: Flag| self.arguments.as_ref().is_some_and(|all| all.contains_key(&flag.argument()));
        if self.packages.contains_key("mindspeed_llm") {
            return Trainer::MindSpeedLlm.into();
        } else if self.packages.contains_key("mindspeed") {
            return Trainer::MindSpeed.into();
        } else if parses(flag::DS_SEQUENCE_PARALLEL_SIZE) {
            return Trainers::DEEPSPEED;
        }
        // The releases between these two have some of the rules of each.
        match self.packages.get("megatron.core").and_then(|version| minor_version(version)) {
            Some(..=12) => Trainer::Megatron012.into(),
            Some(16..) => Trainer::Megatron.into(),
            _ => Trainers::MEGATRON,
        }
    }

    /// The flags that would give the values that the trainer holds now. Those differ from what was passed,
    /// since it fills in sizes, switches off what the layout cannot use, and may read files.
    fn in_force(&self, mut flags: Arguments) -> Arguments {
        for name in Flag::all().filter(|name| name.role() != Role::Harmless && !name.kind().is_private()) {
            let is_passed = flags.iter().any(|(passed, _)| passed == name.name());
            let is_passed_otherwise = !is_passed && flags.has(name);
            // Trainers move the value of an old name to the new one, so their own attribute says little.
            let is_unused_name = name != name.usual() && !is_passed;
            if is_passed_otherwise || is_unused_name {
                continue;
            }
            let argument = self.arguments.as_ref().and_then(|arguments| arguments.get(&name.argument()));
            let mut values = argument.into_iter().chain(self.config.get(&name.config_field())).peekable();
            if values.peek().is_none() {
                continue;
            }
            match values.find_map(|value| as_passed(name, value)) {
                Some(value) => flags.push(name.name(), &value),
                None if name == name.usual() => drop(flags.remove(name)),
                None => {}
            }
        }
        // A configuration has no switch for query groups: its number always counts.
        if self.arguments.is_none() && flags.has(flag::NUM_QUERY_GROUPS) {
            flags.push(flag::GROUP_QUERY_ATTENTION.name(), "");
        }
        flags
    }

    /// The process groups have the last word on the sizes.
    fn layout(&self, in_force: &Arguments) -> Layout {
        let mut flags = in_force.clone();
        if let Some(&stages) = self.groups.get(Dimension::Pp.about().key) {
            flags.set(flag::PIPELINE_MODEL_PARALLEL_SIZE, stages);
        }
        if let Some(&chunks) = self.groups.get(Dimension::Vpp.about().key).filter(|&&chunks| chunks > 1) {
            flags.set(flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK, chunks);
        }
        let mut layout = loop {
            match flags.layout(None) {
                Ok(layout) => break layout,
                // The job runs, so its trainer can read the value. The rest is still worth having.
                Err(unreadable) if flags.remove(unreadable).is_some() => {}
                Err(_) => break Layout::default(),
            }
        };
        for (key, &size) in &self.groups {
            if let Some(dimension) = Dimension::named(key) {
                layout.set(dimension, size.max(1));
            }
        }
        if !flags.has(flag::MICRO_BATCH_SIZE) {
            layout.mbs = 0;
        }
        layout
    }

    fn model(&self, in_force: &Arguments, passed: Option<&Arguments>, layout: &Layout) -> ModelSizes {
        let mut sizes = in_force.model();
        if let Some(built) = &self.model {
            sizes.vocab_size = built.vocab_size.or(sizes.vocab_size);
            if let Some(is_shared) = built.share_embeddings_and_output_weights {
                sizes.untied_embeddings = Some(!is_shared);
            }
            // A program on Megatron-Core picks its attention by a layer specification, and not by flags.
            let has_fused_kernel = built.classes.iter().any(|class| class.ends_with("TEDotProductAttention"));
            let by_flags = sizes.flash_attention.filter(|_| self.arguments.is_some() || has_fused_kernel);
            let asks_for_flash = in_force.has(flag::USE_FLASH_ATTN);
            sizes.flash_attention = by_flags.or(Some(has_fused_kernel || asks_for_flash));
        }
        if sizes.vocab_size.is_some() && !passed.is_some_and(|passed| passed.has(flag::PADDED_VOCAB_SIZE)) {
            sizes.vocab_multiple = in_force.vocabulary_multiple(layout.tp);
        }
        sizes
    }
}

/// The flags in force that are neither passed nor at their default.
///
/// Beside a command line only switches with a price count. The other values are then the trainer's own
/// conclusions from this layout, and would be wrong for another.
fn implied(in_force: &Arguments, passed: Option<&Arguments>, layout: &Layout) -> Arguments {
    let mut implied = Arguments::default();
    for (flag, value) in in_force.flags() {
        let is_priced_switch = flag.role() == Role::Priced && flag.kind() == Kind::Switch;
        let counts = passed.is_none_or(|passed| is_priced_switch && !passed.has(flag));
        let is_default = |trainer| flag.default_under(trainer).is_some_and(|usual| are_equal(usual, value));
        let follows_tp = flag == flag::EXPERT_TENSOR_PARALLEL_SIZE && in_force.expert_tp() == Some(layout.tp);
        let follows_padding = flag == flag::VARIABLE_SEQ_LENGTHS && in_force.has(flag::NO_PAD_TO_SEQ_LENGTHS);
        let is_chosen = !flag.is_derived() && !flag.switches_off() && !follows_tp && !follows_padding;
        if counts && is_chosen && !Trainers::ALL.iter().any(is_default) {
            implied.push(flag.name(), value);
        }
    }
    implied.for_capture()
}

/// What would follow the flag on a command line that gives its argument this value. None where leaving
/// the flag out does.
fn as_passed(flag: Flag, value: &Value) -> Option<String> {
    if flag.kind() == Kind::Switch {
        return (value.as_bool()? != flag.switches_off()).then(String::new);
    }
    let text = match value {
        Value::Array(items) => {
            let words: Vec<String> = items.iter().filter_map(word).collect();
            match flag {
                _ if words.is_empty() => return None,
                // Megatron tells a list of layers from a period by its brackets.
                flag::MOE_LAYER_FREQ => format!("[{}]", words.join(",")),
                _ if flag.kind().takes_several_words() => words.join(" "),
                _ => words.join(","),
            }
        }
        scalar => word(scalar)?,
    };
    Some(text).filter(|text| !text.is_empty())
}

fn word(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// The 12 of `0.12.1`.
pub(crate) fn minor_version(version: &str) -> Option<u32> {
    version.strip_prefix("0.")?.split('.').next()?.parse().ok()
}
