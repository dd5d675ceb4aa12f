//! Chooses the flags that put the layers on the stages, such that the trainer builds the same model.

use std::collections::BTreeMap;

use super::change::Change;
use super::numbering::{Numbering, Numbers, changes_prediction_layers};
use super::original::{LLM, NEWEST_MEGATRON, Original};
use super::spelling::{Speller, Spelling, Wanted, comma_list, counted_ends};
use crate::job::{Arguments, Illegal, Trainers, even_split, require};
use crate::trainers::stages::Stages;
use crate::trainers::table::{Flag, flag};

pub(super) struct Placement {
    /// All of [`Stages::FLAGS`] that are passed. None keeps the job's own.
    pub flags: Option<BTreeMap<Flag, String>>,
    pub stages: Stages,
    pub changes: Vec<Change>,
}

impl Placement {
    pub fn unchanged(stages: Stages) -> Self {
        Self { flags: None, stages, changes: Vec::new() }
    }

    pub fn is_sure(&self) -> bool {
        !self.changes.iter().any(Change::needs_consent)
    }
}

pub(super) fn place(original: &Original, wanted: &Wanted) -> Result<Placement, Illegal> {
    let listed =
        (!wanted.list.is_empty()).then(|| wanted.list.iter().fold(0u32, |sum, n| sum.saturating_add(*n)));
    let own =
        original.stages.as_ref().filter(|own| has_shape(own, wanted) && wanted.may_fold == own.is_folded);
    let Some(layers) = original.job.model.num_layers.or(listed) else {
        return match own {
            Some(own) => Ok(Placement::unchanged(own.clone())),
            None => check_movable(original).map(|()| without_layer_count(wanted)),
        };
    };
    let placer = Placer { original, wanted, layers, numbering: Numbering::of(original) };
    let own = own.filter(|own| placer.is_whole(own));
    if let Some(own) = own.filter(|own| placer.is_best_left_alone(own)) {
        return Ok(placer.keep(own));
    }
    let placed = placer.place_anew();
    // Where no other split is as good, a free one may as well be the job's own.
    match own.filter(|_| wanted.list.is_empty()) {
        Some(own) if !placed.as_ref().is_ok_and(Placement::is_sure) => Ok(placer.keep(own)),
        _ => placed,
    }
}

/// Some flags place the layers in ways that are not followed here, and hold for the job's own stages only.
fn check_movable(original: &Original) -> Result<(), Illegal> {
    let fixing = [
        flag::AUTOMATED_PIPELINE,
        flag::LAYERWISE_DISAGGREGATED_TRAINING,
        flag::PIPELINE_MODEL_PARALLEL_SPLIT_RANK,
        flag::ENCODER_PIPELINE_MODEL_PARALLEL_SIZE,
        flag::STANDALONE_EMBEDDING_STAGE,
    ];
    let is_piped = original.value(flag::HYBRID_LAYER_PATTERN).is_some_and(|pattern| pattern.contains('|'));
    let fixing = fixing.into_iter().find(|flag| original.value(*flag).is_some_and(|value| value != "0"));
    match fixing.or(is_piped.then_some(flag::HYBRID_LAYER_PATTERN)) {
        Some(flag) => Err(Illegal(format!("{flag} fixes the pipeline stages: edit it by hand"))),
        None => Ok(()),
    }
}

fn has_shape(stages: &Stages, wanted: &Wanted) -> bool {
    let has_list = wanted.list.is_empty() || stages.real_layers_by_stage() == wanted.list;
    (stages.pp, stages.vpp) == (wanted.pp, wanted.vpp) && has_list
}

fn without_layer_count(wanted: &Wanted) -> Placement {
    let Wanted { pp, vpp, may_fold, .. } = *wanted;
    let flags = (vpp > 1).then(|| (flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK, vpp.to_string()));
    let remark = format!("without {}, the stages were not checked against the layers", flag::NUM_LAYERS);
    Placement {
        flags: Some(flags.into_iter().collect()),
        stages: Stages {
            layers: None,
            pp,
            vpp,
            list: Vec::new(),
            noop: Default::default(),
            chunks: Vec::new(),
            is_folded: may_fold,
        },
        changes: Vec::from_iter((pp > 1).then_some(Change::Remark(remark))),
    }
}

struct Placer<'a> {
    original: &'a Original<'a>,
    wanted: &'a Wanted,
    layers: u32,
    numbering: Numbering,
}

impl Placer<'_> {
    /// Whether the stages hold each layer once, and divide as their flags need.
    fn is_whole(&self, stages: &Stages) -> bool {
        let total = stages.padded_layers().unwrap_or(0);
        let are_equal = stages.chunks.windows(2).all(|pair| pair[0] == pair[1]);
        let must_be_equal = stages.list.is_empty() || !stages.noop.is_empty();
        stages.chunks.iter().sum::<u32>() == total
            && (stages.chunks.len() as u32).is_multiple_of(stages.pp)
            && (are_equal || !must_be_equal)
    }

    /// A layout that leaves the split free gets equal stages where there can be any.
    fn is_best_left_alone(&self, own: &Stages) -> bool {
        let is_as_even = own.real_layers_by_stage() == even_split(self.layers, own.pp);
        let can_be_equal = self.layers.is_multiple_of(own.chunks.len() as u32);
        let is_plain_or_needed =
            own.list.is_empty() || (!can_be_equal && (is_as_even || !own.noop.is_empty()));
        let lacks_list =
            self.original.always_lists_layers && own.list.is_empty() && own.pp > 1 && own.vpp == 1;
        !lacks_list && (!self.wanted.list.is_empty() || is_plain_or_needed)
    }

    fn keep(&self, own: &Stages) -> Placement {
        let mut placement = Placement::unchanged(own.clone());
        let (intended, built) = (Numbers::intended(own), Numbers::built(self.original, own));
        if let Some((name, changed)) = self.numbering.difference(&intended, &built) {
            placement.changes.push(Change::Remark(format!(
                "MindSpeed-LLM numbers layers as if the stages were equal, so under the job's own stages \
                 {changed} of its {} layers are not of the kind that {name} means",
                self.layers
            )));
        }
        placement
    }

    fn place_anew(&self) -> Result<Placement, Illegal> {
        check_movable(self.original)?;
        self.check_request()?;
        let mut unsure = None;
        let mut refusal = None;
        for is_folded in [true, false].into_iter().filter(|is_folded| self.wanted.may_fold || !is_folded) {
            let speller =
                Speller { original: self.original, wanted: self.wanted, layers: self.layers, is_folded };
            let mut proposals = speller.proposals();
            // Flags that every candidate trainer takes go first. Without a script to tell, the list does.
            proposals.sort_by_key(|spelling| !self.is_accepted(spelling));
            for spelling in proposals.iter().filter(|spelling| self.may_be_assumed(spelling)) {
                let Some(stages) = self.read_back(spelling, is_folded) else { continue };
                match self.judge(spelling, stages) {
                    Ok(placement) if placement.is_sure() => return Ok(placement),
                    Ok(placement) => drop(unsure.get_or_insert(placement)),
                    Err(rule) => drop(refusal.get_or_insert(rule)),
                }
            }
        }
        unsure.ok_or_else(|| refusal.unwrap_or_else(|| self.lacks_flags()))
    }

    fn check_request(&self) -> Result<(), Illegal> {
        let (original, layers) = (self.original, self.layers);
        let Wanted { pp, vpp, list, .. } = self.wanted;
        if list.is_empty() {
            let slots = original.padded_layers().unwrap_or(layers) + counted_ends(original).count() as u32;
            require!(*pp <= slots, "pp {pp} is more than the {layers} layers");
            require!(
                pp.saturating_mul(*vpp) <= slots,
                "pp {pp} × vpp {vpp} is more than the {layers} layers"
            );
        }
        Ok(())
    }

    fn is_accepted(&self, spelling: &Spelling) -> bool {
        let is_bare = self.original.layout.is_none() && self.original.is_of_unknown_trainer();
        self.original.trainers.is_within(spelling.trainers) || (is_bare && spelling.trainers == LLM)
    }

    /// Where nothing tells the trainer, a user who asks for uneven stages gets MindSpeed-LLM's flag and a note.
    fn may_be_assumed(&self, spelling: &Spelling) -> bool {
        self.is_accepted(spelling) || (self.original.is_of_unknown_trainer() && spelling.trainers == LLM)
    }

    /// The stages that the flags give, if they are the wanted ones.
    fn read_back(&self, spelling: &Spelling, is_folded: bool) -> Option<Stages> {
        let mut arguments = Arguments::default();
        arguments.set(flag::NUM_LAYERS, spelling.total);
        arguments.set(flag::PIPELINE_MODEL_PARALLEL_SIZE, self.wanted.pp);
        if is_folded {
            arguments.set(flag::SCHEDULES_METHOD, "dualpipev");
        }
        for (flag, value) in &spelling.flags {
            arguments.set(*flag, value);
        }
        Stages::read(&arguments).ok().filter(|stages| has_shape(stages, self.wanted))
    }

    fn judge(&self, spelling: &Spelling, stages: Stages) -> Result<Placement, Illegal> {
        self.check_stages(&stages)?;
        let mut changes = Vec::from_iter(self.compare_models(&stages)?);
        if !self.is_accepted(spelling) {
            changes.push(Change::Assumption(format!(
                "wrote MindSpeed-LLM's {}, since nothing in the script tells its trainer; name another with --dialect",
                flag::NUM_LAYER_LIST
            )));
        }
        let list = stages.real_layers_by_stage();
        if self.wanted.list.is_empty() && list.windows(2).any(|pair| pair[0] != pair[1]) {
            let remark = format!("the layers do not divide evenly, so the stages hold {}", comma_list(&list));
            changes.push(Change::Remark(remark));
        }
        let old_total = self.original.padded_layers().unwrap_or(self.layers);
        if spelling.total != old_total {
            changes.push(Change::Remark(format!(
                "{} goes from {old_total} to {} with the no-op layers, and the model keeps its {} real ones. \
                 Weights that are not loaded are drawn with a spread that follows that number",
                flag::NUM_LAYERS,
                spelling.total,
                self.layers
            )));
        }
        Ok(Placement { flags: Some(spelling.flags.clone()), stages, changes })
    }

    fn check_stages(&self, stages: &Stages) -> Result<(), Illegal> {
        let (original, pp) = (self.original, stages.pp);
        let total = stages.padded_layers().unwrap_or(0);
        if let Some(dense) = original.count(flag::FIRST_K_DENSE_REPLACE).filter(|_| pp > 1) {
            let stage = total / pp;
            require!(
                dense < stage.max(1),
                "{} {dense} must be below a stage's {stage} layers",
                flag::FIRST_K_DENSE_REPLACE
            );
        }
        if let Some((name, layer)) = self.numbering.cut_group(stages) {
            return Err(Illegal(format!(
                "under {name}, layer {layer} must be in one chunk with the layer before it"
            )));
        }
        let has_empty_chunk = stages.chunk_ranges().any(|chunk| stages.real_layers_in(chunk) == 0);
        require!(
            !(has_empty_chunk && original.has(flag::LORA_TARGET_MODULES)),
            "with LoRA, every chunk needs a real layer"
        );
        // The layer that predicts further tokens looks its ratio up under the last chunk's first number.
        let last_start = total - stages.chunks.last().copied().unwrap_or(0);
        let ratios = original.value(flag::COMPRESS_RATIOS).filter(|_| original.has(flag::MTP_NUM_LAYERS));
        require!(
            ratios.is_none_or(|ratios| ratios.split_whitespace().count() > last_start as usize),
            "with {} and multi-token prediction, the last chunk needs a real layer",
            flag::COMPRESS_RATIOS
        );
        if original.is_mamba() {
            require!(stages.vpp == 1, "Mamba's layers cannot be put in virtual stages by flags");
            require!(
                stages.list.is_empty()
                    || (original.trainers == NEWEST_MEGATRON && stages.chunks.iter().all(|n| *n > 0)),
                "Mamba's stack takes only equal stages"
            );
        }
        Ok(())
    }

    /// Refuses stages under which the trainer would build another model. The one exception is a job whose
    /// own stages are misnumbered: it may get the model that its flags mean, and is told so.
    fn compare_models(&self, stages: &Stages) -> Result<Option<Change>, Illegal> {
        let built = Numbers::built(self.original, stages);
        let (old_built, old_intended) = match &self.original.stages {
            Some(own) if self.is_whole(own) => (Numbers::built(self.original, own), Numbers::intended(own)),
            Some(own) => (Numbers::intended(own), Numbers::intended(own)),
            None => (Numbers::of_plain(self.layers), Numbers::of_plain(self.layers)),
        };
        let Some((name, changed)) = self.numbering.difference(&old_built, &built) else {
            return Ok(changes_prediction_layers(self.original, &old_built, &built).then(|| {
                Change::Model(format!(
                    "the layer that predicts further tokens is numbered as the last chunk's first, and by {} \
                     its rotary embedding now gets another base",
                    flag::COMPRESS_RATIOS
                ))
            }));
        };
        let layers = self.layers;
        if self.numbering.difference(&old_intended, &built).is_none() {
            return Ok(Some(Change::Model(format!(
                "MindSpeed-LLM misnumbers the layers of the old uneven stages, and {changed} of the {layers} now \
                 become the kind that {name} means"
            ))));
        }
        let cause = match stages.noop.is_empty() && self.original.padded_layers().is_none() {
            true => "MindSpeed-LLM numbers layers as if the stages were equal",
            false => {
                "no-op layers take up numbers, and MindSpeed-LLM numbers listed stages as if they were equal"
            }
        };
        Err(Illegal(format!(
            "{name} counts the layers, and stages of {} would build another model: {cause}",
            comma_list(&stages.real_layers_by_stage())
        )))
    }

    /// Why no flag of the trainer's gives the wanted stages.
    fn lacks_flags(&self) -> Illegal {
        let (Wanted { pp, vpp, list, .. }, layers) = (self.wanted, self.layers);
        let trainers = self.original.trainers;
        Illegal(if list.is_empty() && *vpp > 1 {
            format!("pp {pp} × vpp {vpp} does not divide {layers} layers")
        } else if trainers == Trainers::DEEPSPEED {
            format!(
                "Megatron-DeepSpeed has no flag for uneven stages: pp {pp} × vpp {vpp} must share {layers} layers equally"
            )
        } else if trainers.overlaps(NEWEST_MEGATRON) && trainers != NEWEST_MEGATRON {
            format!(
                "stages of {} with vpp {vpp} need {}, which Megatron-LM 0.12 lacks; for a later release give \
                 --dialect megatron-main",
                comma_list(list),
                flag::PIPELINE_MODEL_PARALLEL_LAYOUT
            )
        } else {
            format!("the trainer has no flags that put {layers} layers on these stages: pp {pp}, vpp {vpp}")
        })
    }
}
