//! The switches that a search may try. None of them changes what is trained.
//!
//! `needs` and `switches` hold what the trainers refuse. The tests here are narrower: a switch is offered
//! only to the jobs and devices that its makers support, and only once the formulas give it a price.

use super::context;
use super::draft::Draft;
use super::original::NEWEST_MEGATRON;
use super::{needs, switches};
use crate::device::DeviceKind;
use crate::job::{Switches, Trainers, name_and_value};
use crate::trainers::table::{Flag, Role, flag};
use crate::trainers::traits::{Objective, SampleLengths, Traits};

/// What a switch may ask of the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform {
    pub kind: DeviceKind,
    /// A name or a capture tells the device, which then tells the family of the trainer.
    pub is_known: bool,
    pub is_atlas_a3: bool,
}

/// How hard a set of switches saves memory. Each level costs more time than the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Thrift {
    /// Every overlap, and only the savings that cost no time.
    Fastest,
    SwapsOptimizer,
    RecomputesCheapParts,
    SwapsAttention,
}

impl Thrift {
    pub const ALL: [Self; 4] =
        [Self::Fastest, Self::SwapsOptimizer, Self::RecomputesCheapParts, Self::SwapsAttention];
}

/// Settings that exclude each other.
struct Group {
    /// A setting drops those of these that it does not add.
    flags: &'static [Flag],
    settings: &'static [Setting],
}

struct Setting {
    /// The first is the switch itself, and the others tune it. With none, the group is off.
    words: &'static [&'static str],
    /// The level from which this is the group's usual setting. Of several at one level, the first is.
    usual_from: Option<Thrift>,
    suits: fn(&Menu, &Draft) -> bool,
}

impl Setting {
    const OFF: Self = Self { words: &[], usual_from: None, suits: |_, _| true };
    const OFF_FOR_SPEED: Self = Self { usual_from: Some(Thrift::Fastest), ..Self::OFF };

    const fn usual(from: Thrift, words: &'static [&'static str], suits: fn(&Menu, &Draft) -> bool) -> Self {
        Self { words, usual_from: Some(from), suits }
    }

    const fn other(words: &'static [&'static str], suits: fn(&Menu, &Draft) -> bool) -> Self {
        Self { words, usual_from: None, suits }
    }

    fn flags(&self) -> impl Iterator<Item = Flag> {
        self.words.iter().filter_map(|word| Flag::named(name_and_value(word).0))
    }
}

const RING: &str = "--context-parallel-algo=megatron_cp_algo";
const ULYSSES: &str = "--context-parallel-algo=ulysses_cp_algo";
const HYBRID: &str = "--context-parallel-algo=hybrid_cp_algo";
const RING_OVERLAP: &str = "--use-cp-send-recv-overlap";

/// Where the usual settings of two groups exclude each other, the later group's is taken.
const GROUPS: &[Group] = &[
    Group {
        flags: &[flag::OVERLAP_GRAD_REDUCE, flag::OVERLAP_PARAM_GATHER],
        settings: &[
            Setting::usual(
                Thrift::Fastest,
                &["--overlap-grad-reduce", "--overlap-param-gather"],
                has_buckets,
            ),
            Setting::usual(Thrift::Fastest, &["--overlap-grad-reduce"], has_buckets),
            Setting::OFF,
        ],
    },
    Group {
        flags: &[
            flag::USE_ASCEND_MC2,
            flag::USE_ASCEND_COC,
            flag::COC_PARALLEL_NUM,
            flag::COC_FUSED_KERNEL,
            flag::TP_COMM_OVERLAP,
        ],
        settings: &[
            Setting::usual(Thrift::Fastest, &["--use-ascend-mc2"], suits_mc2),
            Setting::usual(Thrift::Fastest, &["--use-ascend-coc", "--coc-parallel-num=2"], suits_coc),
            Setting::other(&["--use-ascend-coc", "--coc-parallel-num=4"], suits_coc),
            Setting::usual(Thrift::Fastest, &["--tp-comm-overlap"], suits_user_buffers),
            Setting::OFF,
        ],
    },
    Group {
        flags: &[flag::CONTEXT_PARALLEL_ALGO, flag::ULYSSES_DEGREE_IN_CP, flag::USE_CP_SEND_RECV_OVERLAP],
        settings: &[
            Setting::usual(Thrift::Fastest, &[ULYSSES], |menu, draft| {
                let is_within_node =
                    draft.layout.tp * draft.layout.cp <= draft.job().cluster.devices_per_node;
                is_within_node && suits_ulysses(menu, draft)
            }),
            Setting::usual(Thrift::Fastest, &[RING, RING_OVERLAP], has_free_algorithm),
            Setting::other(&[ULYSSES], suits_ulysses),
            Setting::other(&[HYBRID, "--ulysses-degree-in-cp=2", RING_OVERLAP], suits_hybrid::<2>),
            Setting::other(&[HYBRID, "--ulysses-degree-in-cp=4", RING_OVERLAP], suits_hybrid::<4>),
            Setting::other(&[HYBRID, "--ulysses-degree-in-cp=8", RING_OVERLAP], suits_hybrid::<8>),
        ],
    },
    Group {
        flags: &[flag::CP_COMM_TYPE],
        settings: &[
            Setting::other(&["--cp-comm-type=a2a"], has_free_exchange),
            Setting::other(&["--cp-comm-type=p2p"], has_free_exchange),
        ],
    },
    Group {
        flags: &[
            flag::MOE_FB_OVERLAP,
            flag::MOE_ALLTOALL_OVERLAP_COMM,
            flag::OVERLAP_MOE_EXPERT_PARALLEL_COMM,
        ],
        settings: &[
            Setting::usual(Thrift::Fastest, &["--moe-fb-overlap"], |menu, draft| {
                has_plain_layers(menu, draft) && has_plain_experts(menu, draft)
            }),
            Setting::usual(Thrift::Fastest, &["--moe-alltoall-overlap-comm"], has_plain_experts),
            Setting::usual(Thrift::Fastest, &["--overlap-moe-expert-parallel-comm"], |menu, draft| {
                let has_one_head = draft.count(flag::MTP_NUM_LAYERS).is_none_or(|layers| layers <= 1);
                menu.trainers == NEWEST_MEGATRON && draft.has(flag::BF16) && has_one_head
            }),
            Setting::OFF,
        ],
    },
    Group {
        flags: &[flag::MOE_ZERO_MEMORY],
        settings: &[Setting::other(&["--moe-zero-memory=level0"], has_plain_experts), Setting::OFF],
    },
    Group {
        flags: &[flag::REUSE_FP32_PARAM, flag::SWAP_OPTIMIZER, flag::SWAP_OPTIMIZER_TIMES],
        settings: &[
            Setting::usual(Thrift::Fastest, &["--reuse-fp32-param"], has_plain_adam),
            Setting::usual(Thrift::SwapsOptimizer, &["--swap-optimizer"], has_plain_adam),
            Setting::OFF_FOR_SPEED,
        ],
    },
    Group {
        flags: &[flag::RECOMPUTE_ACTIVATION_FUNCTION, flag::RECOMPUTE_ACTIVATION_FUNCTION_NUM_LAYERS],
        settings: &[
            Setting::usual(Thrift::RecomputesCheapParts, &["--recompute-activation-function"], trains_all),
            Setting::OFF_FOR_SPEED,
        ],
    },
    Group {
        flags: &[flag::RECOMPUTE_NORM, flag::RECOMPUTE_NORM_NUM_LAYERS],
        settings: &[
            Setting::usual(Thrift::RecomputesCheapParts, &["--recompute-norm"], has_plain_layers),
            Setting::OFF_FOR_SPEED,
        ],
    },
    Group {
        flags: &[flag::SWAP_ATTENTION, flag::SWAP_MODULES],
        settings: &[
            Setting::usual(Thrift::SwapsAttention, &["--swap-attention"], trains_all),
            Setting::OFF_FOR_SPEED,
        ],
    },
];

/// Hooks on gradients and on saved tensors are made for one model, all of whose weights are trained.
fn trains_all(menu: &Menu, _: &Draft) -> bool {
    menu.traits.adapters.is_none()
        && matches!(menu.traits.objective, Objective::Pretraining | Objective::FineTuning)
}

fn has_buckets(menu: &Menu, draft: &Draft) -> bool {
    let has_own_sharding =
        !draft.has_none(&[flag::USE_TORCH_FSDP2, flag::USE_MEGATRON_FSDP, flag::LAYERZERO]);
    // An indexer's weights may get no gradient, and their bucket would then never be ready.
    let reaches_all = trains_all(menu, draft) && !draft.has(flag::ENABLE_DSA_INDEXER);
    draft.layout.dp * draft.layout.cp > 1 && reaches_all && !has_own_sharding && is_adam(draft)
}

fn is_adam(draft: &Draft) -> bool {
    draft.value(flag::OPTIMIZER).is_none_or(|name| name == "adam")
}

/// Both switches replace parts of the fused AdamW, as the flags listed here do.
fn has_plain_adam(menu: &Menu, draft: &Draft) -> bool {
    let other_optimizers = [
        flag::O2_OPTIMIZER,
        flag::O2_GRADIENT,
        flag::VIRTUAL_OPTIMIZER,
        flag::COMPRESS_OPTIMIZER,
        flag::QUANT_GRADS,
        flag::QUANT_STATES,
        flag::OPTIMIZER_CPU_OFFLOAD,
        flag::USE_PRECISION_AWARE_OPTIMIZER,
        flag::USE_TORCH_FSDP2,
        flag::USE_MEGATRON_FSDP,
        flag::USE_LEGACY_MODELS,
        flag::FP8_PARAM_GATHER,
    ];
    let is_fused = draft.value(flag::OPTIMIZER_SELECTION).is_none_or(|name| name == "fused_adamw");
    let is_half = draft.has(flag::BF16) || draft.has(flag::FP16);
    menu.traits.adapters.is_none()
        && is_adam(draft)
        && is_fused
        && is_half
        && draft.has_none(&other_optimizers)
}

/// Some switches replace a layer's forward pass with their own, which lacks what other layers add.
fn has_plain_layers(menu: &Menu, draft: &Draft) -> bool {
    let additions = [
        flag::POST_NORM,
        flag::SCALE_DEPTH,
        flag::ENABLE_MHC,
        flag::N_HASH_LAYERS,
        flag::SHARE_KVSTATES,
        flag::APPLY_RESIDUAL_CONNECTION_POST_LAYERNORM,
    ];
    let has_plain_spec = !draft.has(flag::SPEC)
        || ["qwen3_spec", "deepseek_spec"].into_iter().any(|name| draft.original.has_spec(name));
    trains_all(menu, draft)
        && menu.traits.token_mixer.is_none()
        && draft.is(flag::TRANSFORMER_IMPL, "local")
        && has_plain_spec
        && draft.has_none(&additions)
}

/// The overlaps bring their own layer of experts, which has no capacity, no gate and no router by hash.
fn has_plain_experts(menu: &Menu, draft: &Draft) -> bool {
    let additions = [
        flag::MOE_EXPERT_CAPACITY_FACTOR,
        flag::SHARED_EXPERT_GATE,
        flag::N_HASH_LAYERS,
        flag::NUM_ZERO_EXPERTS,
        flag::FP8_FORMAT,
    ];
    draft.layout.ep > 1 && trains_all(menu, draft) && draft.has_none(&additions)
}

/// MindSpeed supports neither MC2 nor CoC for experts.
fn has_plain_products(menu: &Menu, draft: &Draft) -> bool {
    let is_within_node = (2..=draft.job().cluster.devices_per_node).contains(&draft.layout.tp);
    let has_fixed_shapes = menu.traits.sample_lengths != SampleLengths::Varying;
    let is_dense = draft.job().model.num_experts.is_none() && menu.traits.token_mixer.is_none();
    is_within_node && has_fixed_shapes && is_dense && trains_all(menu, draft)
}

fn suits_mc2(menu: &Menu, draft: &Draft) -> bool {
    has_plain_products(menu, draft) && !menu.platform.is_atlas_a3
}

/// CoC cuts each device's tokens into its parts.
fn suits_coc(menu: &Menu, draft: &Draft) -> bool {
    let parts = 4 * draft.layout.tp * draft.layout.cp;
    has_plain_products(menu, draft) && draft.job().model.seq_length.is_some_and(|n| n.is_multiple_of(parts))
}

/// Transformer Engine's buffers have one fixed shape, and exist only for GPUs.
fn suits_user_buffers(menu: &Menu, draft: &Draft) -> bool {
    uses_transformer_engine(menu, draft)
        && has_plain_products(menu, draft)
        && !draft.has(flag::MULTI_LATENT_ATTENTION)
}

fn uses_transformer_engine(menu: &Menu, draft: &Draft) -> bool {
    menu.trainers.is_within(Trainers::MEGATRON)
        && !draft.is(flag::TRANSFORMER_IMPL, "local")
        && !draft.has(flag::USE_LEGACY_MODELS)
}

/// Packed and unpadded samples are cut for the algorithm that the job has.
fn has_free_algorithm(menu: &Menu, draft: &Draft) -> bool {
    draft.layout.cp > 1
        && draft.trainers().is_within(Trainers::MINDSPEED)
        && menu.traits.sample_lengths == SampleLengths::Fixed
        && context::algorithms_for_model(draft).is_empty()
}

fn suits_ulysses(menu: &Menu, draft: &Draft) -> bool {
    has_free_algorithm(menu, draft) && context::shares_heads(draft, draft.layout.cp)
}

fn suits_hybrid<const DEGREE: u32>(menu: &Menu, draft: &Draft) -> bool {
    let cp = draft.layout.cp;
    let divides = DEGREE < cp && cp.is_multiple_of(DEGREE);
    has_free_algorithm(menu, draft) && divides && context::shares_heads(draft, DEGREE)
}

fn has_free_exchange(menu: &Menu, draft: &Draft) -> bool {
    draft.layout.cp > 1
        && uses_transformer_engine(menu, draft)
        && menu.traits.token_mixer.is_none()
        && !draft.has(flag::HIERARCHICAL_CONTEXT_PARALLEL_SIZES)
}

/// One setting of one group, as a [`Menu`] numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offer(usize);

struct Entry {
    group: usize,
    setting: &'static Setting,
    flags: Vec<Flag>,
}

/// The settings that one job may be given, on its trainer and its devices.
pub struct Menu {
    platform: Platform,
    trainers: Trainers,
    traits: Traits,
    /// The job's values of the flags of all groups.
    own: Vec<(Flag, String)>,
    asked: Switches,
    entries: Vec<Entry>,
}

impl Menu {
    /// `asked` are the user's switches, which every layout gets. Their groups are left alone, and so are
    /// those in which the job has a flag with no price.
    pub fn new(rules: &super::Rulebook, platform: Platform, asked: &Switches) -> Self {
        let (original, arguments) = (&rules.original, &rules.original.job.arguments);
        let family = match platform.kind {
            DeviceKind::Npu => Trainers::MINDSPEED,
            DeviceKind::Gpu | DeviceKind::Cpu => Trainers::MEGATRON,
        };
        let tells_family = platform.is_known && original.is_of_unknown_trainer();
        let trainers = if tells_family { original.trainers & family } else { original.trainers };
        let is_fixed = |flag: Flag| {
            asked.mentions(flag.name()) || (flag.role() == Role::Unpriced && original.is_switch(flag))
        };
        let is_fixed_on = |flag: Flag| is_fixed(flag) && !asked.drops(flag.name());
        let is_at_hand = |flag: &Flag| {
            let needs_npu = flag.trainers().is_within(Trainers::MINDSPEED);
            trainers.is_within(flag.trainers())
                && !(needs_npu && platform.kind == DeviceKind::Gpu)
                && !switches::rivals(*flag).any(is_fixed_on)
        };
        let mut entries = Vec::new();
        for (group, Group { flags, settings }) in GROUPS.iter().enumerate() {
            // Only a whole command line shows that no flag stands in a switch's way.
            if !arguments.is_whole() || flags.iter().copied().any(is_fixed) {
                continue;
            }
            for setting in *settings {
                let flags: Vec<Flag> = setting.flags().collect();
                if flags.first().is_none_or(|flag| flag.role() == Role::Priced)
                    && flags.iter().all(is_at_hand)
                {
                    entries.push(Entry { group, setting, flags });
                }
            }
        }
        let all_flags = GROUPS.iter().flat_map(|group| group.flags);
        let own = all_flags.filter_map(|flag| Some((*flag, original.value(*flag)?.to_owned()))).collect();
        Self { platform, trainers, traits: arguments.traits(), own, asked: asked.clone(), entries }
    }

    /// For each group that can save memory, the menu of that group alone.
    pub fn single_savings(rules: &super::Rulebook, platform: Platform, asked: &Switches) -> Vec<Self> {
        let saves =
            |group: &Group| group.settings.iter().any(|setting| setting.usual_from > Some(Thrift::Fastest));
        let mut menus = Vec::new();
        for (number, _) in GROUPS.iter().enumerate().filter(|(_, group)| saves(group)) {
            let mut menu = Self::new(rules, platform, asked);
            menu.entries.retain(|entry| entry.group == number);
            if menu.entries.iter().any(|entry| !entry.flags.is_empty()) {
                menus.push(menu);
            }
        }
        menus
    }

    /// The settings that suit a layout. The rules may still refuse some of them together.
    pub fn offers(&self, draft: &Draft) -> Vec<Offer> {
        let suits = |entry: &Entry| {
            let is_allowed = |flag: &Flag| {
                needs::allows(draft, *flag)
                    && (self.own_value(*flag).is_some() || switches::unmet_condition(draft, *flag).is_none())
            };
            // What the job already has, it may keep.
            let is_own = !entry.flags.is_empty() && entry.setting.words.iter().all(|word| self.passes(word));
            let is_context = entry.flags.iter().any(|flag| context::CONTEXT_TUNING_FLAGS.contains(flag));
            ((is_own && !is_context) || (entry.setting.suits)(self, draft))
                && entry.flags.iter().all(is_allowed)
        };
        let numbered = self.entries.iter().enumerate();
        numbered.filter(|(_, entry)| suits(entry)).map(|(number, _)| Offer(number)).collect()
    }

    /// Every setting that the job may have under some layout.
    pub fn all_offers(&self) -> Vec<Offer> {
        (0..self.entries.len()).map(Offer).collect()
    }

    /// Each group at its usual setting for a level, among these offers.
    pub fn usual(&self, offers: &[Offer], thrift: Thrift) -> Switches {
        let mut switches = self.asked.clone();
        for of_group in offers.chunk_by(|a, b| self.entries[a.0].group == self.entries[b.0].group) {
            let level =
                |offer: &Offer| self.entries[offer.0].setting.usual_from.filter(|from| *from <= thrift);
            let usual =
                of_group.iter().rev().filter(|offer| level(offer).is_some()).max_by_key(|offer| level(offer));
            if let Some(offer) = usual {
                switches = self.with(&switches, *offer);
            }
        }
        switches
    }

    /// `switches` with the settings that this level is the first to have.
    pub fn with_level(&self, switches: &Switches, offers: &[Offer], thrift: Thrift) -> Switches {
        let own = offers.iter().filter(|offer| self.entries[offer.0].setting.usual_from == Some(thrift));
        own.fold(switches.clone(), |switches, offer| self.with(&switches, *offer))
    }

    /// `switches` with one group at another setting, and with the groups that exclude it off.
    pub fn with(&self, switches: &Switches, offer: Offer) -> Switches {
        let Entry { group, setting, flags } = &self.entries[offer.0];
        let mut switches = switches.clone();
        self.set(&mut switches, &GROUPS[*group], setting);
        for rival in flags.iter().flat_map(|flag| switches::rivals(*flag)) {
            let is_on = match self.own_value(rival) {
                Some(_) => !switches.drops(rival.name()),
                None => switches.mentions(rival.name()),
            };
            let holds_rival = |other: &&Group| other.flags.contains(&rival);
            if let Some(other) = GROUPS.iter().filter(|_| is_on).find(holds_rival) {
                self.set(&mut switches, other, &Setting::OFF);
            }
        }
        switches
    }

    /// `switches` with the group of this offer as the job has it.
    pub fn without(&self, switches: &Switches, offer: Offer) -> Switches {
        let mut switches = switches.clone();
        for flag in GROUPS[self.entries[offer.0].group].flags {
            switches.forget(flag.name());
        }
        switches
    }

    fn set(&self, switches: &mut Switches, group: &Group, setting: &Setting) {
        let is_own = !setting.words.is_empty() && setting.words.iter().all(|word| self.passes(word));
        for flag in group.flags {
            switches.forget(flag.name());
            let is_set = setting.words.iter().any(|word| name_and_value(word).0 == flag.name());
            // The job's own tuning of a switch stays with it.
            let stays = is_set || (is_own && switches::tunes(*flag, setting.flags().next()));
            if self.own_value(*flag).is_some() && !stays {
                switches.drop_flag(flag.name());
            }
        }
        for word in setting.words.iter().filter(|word| !self.passes(word)) {
            switches.add_flag(*word);
        }
    }

    fn own_value(&self, flag: Flag) -> Option<&str> {
        self.own.iter().find(|(own, _)| *own == flag).map(|(_, value)| value.as_str())
    }

    /// Whether the job passes this word, or has its value by default.
    fn passes(&self, word: &str) -> bool {
        let (name, value) = name_and_value(word);
        let own = self.own.iter().find(|(own, _)| own.name() == name).map(|(_, value)| value.as_str());
        own.or_else(|| Flag::named(name).filter(|_| !value.is_empty())?.default()) == Some(value)
    }
}

/// Whether a search may offer this flag, and so whether it is known to leave the training as it is.
pub(super) fn is_on_menu(flag: Flag) -> bool {
    GROUPS.iter().any(|group| group.flags.contains(&flag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_is_a_valid_flag_of_its_group() {
        for group in GROUPS {
            for word in group.settings.iter().flat_map(|setting| setting.words) {
                assert_eq!(Switches::asked(&[word.to_string()], &[]).unwrap().add, [*word]);
                assert!(group.flags.iter().any(|flag| flag.name() == name_and_value(word).0), "{word}");
            }
        }
    }
}
