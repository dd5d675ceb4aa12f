//! From a script's flags and a new layout to the flags that the script must pass.

use profile_agent_core::job::{Cluster, Illegal, Layout, MAX_DEVICES, Recompute, Workload};

use super::flags::Values;
use super::settings::*;
use super::stages::{self, Stages, is_even};
use super::{ApplyOptions, dependents};

/// The flags that a rewrite must arrive at, and what the user should hear about it.
pub struct Plan {
    pub values: Values,
    pub notes: Vec<String>,
}

/// What the script says now.
pub struct Present<'a> {
    pub values: &'a Values,
    pub stages: &'a Stages,
    pub layout: Layout,
    pub devices: Option<u32>,
    pub dialect: Option<Dialect>,
}

impl Plan {
    pub fn new(present: &Present, layout: &Layout, options: &ApplyOptions) -> Result<Self, Illegal> {
        let mut plan = Self { values: present.values.clone(), notes: Vec::new() };
        let dialect = options.dialect.or(present.dialect);
        plan.keep_global_batch(present, layout, options);
        let workload = plan.workload(layout, present.devices);
        let layout = &workload.fill(layout.clone());
        workload.check_arithmetic(layout)?;

        plan.set_sizes(&present.layout, layout, options);
        plan.set_recompute(&present.layout, layout);
        plan.set_stages(present, layout, dialect, options)?;
        if plan.values != *present.values || options.like_tinker {
            dependents::settle(&mut plan, &present.layout, layout, present.devices, options.like_tinker);
        }
        plan.check(layout, present.devices, dialect)?;
        plan.note_checkpoint(present, dialect);
        Ok(plan)
    }

    /// A layout's flags alone, sizes first.
    pub fn bare(
        stages: &Stages,
        layout: &Layout,
        options: &ApplyOptions,
    ) -> Result<Vec<(String, String)>, Illegal> {
        let (values, old) = (Values::new(), Layout { tp: 0, pp: 0, mbs: 0, ..Layout::default() });
        let mut plan = Self { values: Values::new(), notes: Vec::new() };
        let mut workload = plan.workload(layout, None);
        workload.model.num_layers = stages.layers;
        workload.check_arithmetic(&workload.fill(layout.clone()))?;
        plan.set_sizes(&old, layout, options);
        plan.set_recompute(&old, layout);
        let present = Present { values: &values, stages, layout: old, devices: None, dialect: None };
        plan.set_stages(&present, layout, options.dialect, options)?;
        options.global_batch_size.inspect(|size| plan.set(GBS, size));
        dependents::settle(&mut plan, layout, layout, None, options.like_tinker);
        let mut flags = Vec::from_iter(plan.values);
        flags.sort_by_key(|(name, _)| {
            [TP, PP, EP, CP, MBS, GBS].iter().position(|size| size == name).unwrap_or(usize::MAX)
        });
        Ok(flags)
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.values.insert(name.to_owned(), value.to_string());
    }

    pub fn remove(&mut self, name: &str, reason: &str) {
        if self.values.remove(name).is_some() {
            self.notes.push(format!("dropped {name}: {reason}"));
        }
    }

    fn keep_global_batch(&mut self, present: &Present, new: &Layout, options: &ApplyOptions) {
        let old = &present.layout;
        let is_stated =
            [GBS, "--step-batch-size-schedule"].iter().any(|name| self.values.contains_key(*name));
        if let Some(size) = options.global_batch_size {
            self.set(GBS, size);
        } else if !is_stated && (old.tp, old.pp, old.cp, old.mbs) != (new.tp, new.pp, new.cp, new.mbs) {
            // Left out, it is one micro-batch for each replica, and would change with the layout.
            match present.devices {
                Some(_) => self.set(GBS, old.dp.saturating_mul(old.mbs)),
                None => self.notes.push(format!("without {GBS}, the global batch changes with the layout")),
            }
        }
        if present.devices.is_none() {
            self.notes
                .push("the number of devices is unknown, so the layout was not checked against it".into());
        }
    }

    /// Unknown sizes are given values that break no rule.
    fn workload(&self, layout: &Layout, devices: Option<u32>) -> Workload {
        let product = |sizes: &[u32]| sizes.iter().fold(1u32, |all, size| all.saturating_mul(*size).max(1));
        let etp = number(&self.values, ETP).unwrap_or(1);
        let all =
            devices.unwrap_or(product(&[layout.tp, layout.pp, layout.cp, layout.ep, etp]).min(MAX_DEVICES));
        let batch = number(&self.values, GBS).filter(|_| devices.is_some());
        Workload {
            model: profile_agent_core::job::Arguments::from_pairs(&self.values).model(),
            cluster: Cluster { devices: all, devices_per_node: all },
            global_batch_size: batch.unwrap_or(product(&[all, layout.mbs])),
            switches: self.values.iter().map(|(name, value)| format!("{name}={value}")).collect(),
        }
    }

    fn set_sizes(&mut self, old: &Layout, new: &Layout, options: &ApplyOptions) {
        for (name, before, after) in [(TP, old.tp, new.tp), (PP, old.pp, new.pp), (MBS, old.mbs, new.mbs)] {
            if before != after || options.like_tinker {
                self.set(name, after);
            }
        }
        for (name, before, after) in [(EP, old.ep, new.ep), (CP, old.cp, new.cp)] {
            if before != after {
                self.set(name, after);
            }
        }
        if options.like_tinker && new.cp == 1 {
            self.remove(CP, "the new layout has no context parallelism");
        }
        for (name, on, what) in
            [(SP, new.sp, "sequence parallelism"), (DIST_OPT, new.dist_opt, "distributed optimizer")]
        {
            match on {
                true => drop(self.values.entry(name.to_owned()).or_default()),
                false => self.remove(name, &format!("the new layout has no {what}")),
            }
        }
    }

    fn set_recompute(&mut self, old: &Layout, new: &Layout) {
        if old.recompute == new.recompute {
            return;
        }
        let (wanted, reason) = match new.recompute {
            Recompute::Full | Recompute::Layers(_) => {
                let layers = new.recompute.count();
                let method = if layers.is_some() { "block" } else { "uniform" };
                let count = layers.unwrap_or(1).to_string();
                let flags = vec![(GRANULARITY, "full".into()), (METHOD, method.into()), (RECOMPUTED, count)];
                (flags, "the new layout recomputes whole layers")
            }
            Recompute::Selective => {
                (vec![(GRANULARITY, "selective".into())], "the new layout recomputes selectively")
            }
            Recompute::Off => (Vec::new(), "the new layout has no recompute"),
        };
        let group = [
            GRANULARITY,
            METHOD,
            RECOMPUTED,
            SELECTIVE,
            CHECKPOINTED,
            "--recompute-modules",
            "--checkpoint-num-layers",
        ];
        self.replace_group(&group, wanted, reason);
    }

    fn replace_group(&mut self, group: &[&str], wanted: Vec<(&str, String)>, reason: &str) {
        for name in group.iter().filter(|name| wanted.iter().all(|(kept, _)| kept != *name)) {
            self.remove(name, reason);
        }
        wanted.into_iter().for_each(|(name, value)| self.set(name, value));
    }

    fn set_stages(
        &mut self,
        present: &Present,
        layout: &Layout,
        dialect: Option<Dialect>,
        options: &ApplyOptions,
    ) -> Result<(), Illegal> {
        if present.stages.suit(layout) && !(options.like_tinker && present.stages.list.is_empty()) {
            return Ok(());
        }
        if self.values.get("--hybrid-layer-pattern").is_some_and(|pattern| pattern.contains('|')) {
            return Err(Illegal("--hybrid-layer-pattern fixes the pipeline stages: edit it by hand".into()));
        }
        if present.stages.layers.is_none() && layout.pp > 1 {
            self.notes.push(format!("without {LAYERS}, the stages were not checked against the layers"));
        }
        let writer = stages::Writer {
            old: present.values,
            stages: present.stages,
            dialect: dialect.unwrap_or(Dialect::Mindspeed),
            always_list: options.like_tinker,
        };
        let flags = writer.flags(layout).map_err(Illegal)?;
        if dialect.is_none() && flags.iter().any(|(name, _)| *name == stages::LIST) {
            self.notes.push(format!(
                "wrote MindSpeed's {}, since nothing in the script tells its dialect; for Megatron-LM use --dialect megatron",
                stages::LIST
            ));
        }
        self.replace_group(&stages::FLAGS, flags, "it described the old pipeline stages");
        let list = stages::read(&self.values).map(|stages| stages.list).unwrap_or_default();
        if layout.num_layer_list.is_empty() && !is_even(&list) {
            self.notes.push(format!("the layers do not divide evenly, so the stages hold {list:?}"));
        }
        if self.values.contains_key("--deepspeed") && !is_even(&list) {
            self.notes.push("uneven stages need a trainer with Megatron-LM's flags for them".into());
        }
        Ok(())
    }

    /// Checks the finished flags as the trainer would at its start.
    fn check(&self, layout: &Layout, devices: Option<u32>, dialect: Option<Dialect>) -> Result<(), Illegal> {
        let mut workload = self.workload(layout, devices);
        let stages =
            stages::read(&self.values).map_err(|name| Illegal(format!("{name} would not be valid")))?;
        // With tp 1 the trainer switches sequence parallelism off by itself.
        let mut layout = Layout { sp: layout.sp && layout.tp > 1, ..workload.fill(layout.clone()) };
        if !stages.noop.is_empty() {
            (workload.model.num_layers, layout.num_layer_list) = (stages.padded_layers(), Vec::new());
        } else if layout.vpp > 1 && !stages.list.is_empty() {
            (workload.model.num_layers, layout.num_layer_list) = (None, Vec::new());
        }
        // Megatron-LM shares one query group between several devices.
        let groups = &mut workload.model.num_query_groups;
        groups.take_if(|groups| dialect != Some(Dialect::Mindspeed) && layout.tp.is_multiple_of(*groups));
        workload.check_startup(&layout)
    }

    fn note_checkpoint(&mut self, present: &Present, dialect: Option<Dialect>) {
        let Some(checkpoint) =
            ["--load", "--pretrained-checkpoint"].iter().find_map(|name| self.values.get(*name))
        else {
            return;
        };
        let shards = |values: &Values| {
            let plain = |stages: Stages| {
                if is_even(&stages.list) { Stages { list: Vec::new(), ..stages } } else { stages }
            };
            let stages = stages::read(values).map(plain);
            ([TP, EP].map(|name| number(values, name).unwrap_or(1)), number(values, ETP), stages)
        };
        let optimizer = |values: &Values| (values.contains_key(DIST_OPT), number(values, CP).unwrap_or(1));
        let reshards = match self.values.get("--ckpt-format") {
            Some(format) => format != "torch",
            None => dialect == Some(Dialect::Megatron) && !self.values.contains_key("--deepspeed"),
        };
        let loads_optimizer =
            !["--no-load-optim", "--finetune"].iter().any(|name| self.values.contains_key(*name));
        let note = if shards(present.values) == shards(&self.values) {
            if optimizer(present.values) == optimizer(&self.values) || !loads_optimizer {
                return;
            }
            format!("the optimizer state in the checkpoint {checkpoint} may not load under the new layout")
        } else if reshards {
            format!(
                "the checkpoint {checkpoint} was saved under the old layout: a distributed format is resharded as it \
                 loads, and one in the `torch` format must be converted first"
            )
        } else {
            format!(
                "the checkpoint {checkpoint} is split for the old layout, and must be converted for the new one"
            )
        };
        self.notes.push(note);
    }
}
