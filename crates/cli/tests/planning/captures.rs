//! Planning from captures: their devices, and what a rehearsal may teach. The captures are made up.

use profile_agent_core::capture::{
    Call, DeviceInfo, DeviceUsage, EvidenceKind, Header, Job, Module, ModuleKind, Need, OutOfMemory, Pass,
    Record, Step, StepKind, Writer, append_rehearsal,
};
use profile_agent_core::job::{Layout, ModelSizes};

use super::*;

const MIB: u64 = 1 << 20;
const MS: u64 = 1_000_000;
const NEED: Need = Need {
    highest_bytes: 9000 * MIB,
    reserve_bytes: 500 * MIB,
    hccl_bytes: 400 * MIB,
    runtime_bytes: 200 * MIB,
    margin_bytes: 600 * MIB,
};

/// One rank of a job of four layers on two devices. A layer keeps 1,000 MiB, about twice what the formulas say.
#[derive(Clone, Copy)]
struct Captured {
    evidence: EvidenceKind,
    backend: &'static str,
    chip: &'static str,
    /// Of each pass through each module.
    call_ms: u64,
    states_its_model: bool,
    runs_out_of_memory: bool,
    mbs: u32,
    /// What the whole device held, where the capture tells.
    device_mib: Option<u64>,
}

const TRIAL: Captured = Captured {
    evidence: EvidenceKind::Trial,
    backend: "torch-npu",
    chip: "Ascend910B2",
    call_ms: 10,
    states_its_model: true,
    runs_out_of_memory: false,
    mbs: 2,
    device_mib: None,
};
const REHEARSAL: Captured = Captured { evidence: EvidenceKind::Rehearsal, ..TRIAL };

impl Captured {
    fn write(self, desk: &Desk, folder: &str) {
        fs::create_dir(desk.path(folder)).unwrap();
        let header = Header {
            launch_id: folder.to_owned(),
            world_size: 2,
            evidence: self.evidence,
            device: DeviceInfo {
                backend: self.backend.to_owned(),
                name: Some(self.chip.to_owned()),
                total_bytes: Some(20000 * MIB),
                ..DeviceInfo::default()
            },
            ..Header::default()
        };
        let mut writer = Writer::create(&desk.path(folder), &header, MIB).unwrap();
        writer.record(Record::Job(&self.job())).unwrap();
        let kinds = [[ModuleKind::Head].as_slice(), &[ModuleKind::Layer; 4], &[ModuleKind::Tail]].concat();
        for (id, kind) in (0..).zip(&kinds) {
            writer
                .record(Record::Module(&Module {
                    id,
                    path: format!("blocks.{id}"),
                    kind: Some(*kind),
                    ..Module::default()
                }))
                .unwrap();
        }
        let mut now_ns = 0;
        for (index, kind) in (0..).zip([StepKind::Module, StepKind::Module, StepKind::Timed]) {
            let start_ns = now_ns;
            let mut level = 3000 * MIB;
            let forward = (0..6).map(|module| (module, Pass::Forward, 1000 * MIB as i64));
            let backward = (0..6).rev().map(|module| (module, Pass::Backward, -1000 * MIB as i64));
            for (module, pass, change) in forward.chain(backward) {
                let call = Call {
                    module,
                    pass,
                    start_ns: now_ns,
                    duration_ns: self.call_ms * MS,
                    entry_bytes: Some(level),
                    change_bytes: Some(change),
                    peak_bytes: Some(change.max(0) as u64),
                    ..Call::default()
                };
                if kind == StepKind::Module {
                    writer.call(&call).unwrap();
                }
                level = level.saturating_add_signed(change);
                now_ns += call.duration_ns;
            }
            if self.runs_out_of_memory {
                writer.record(Record::OutOfMemory(&OutOfMemory::default())).unwrap();
                break;
            }
            writer
                .record(Record::Step(&Step {
                    index,
                    kind,
                    start_ns,
                    duration_ns: now_ns - start_ns,
                    allocated_bytes: Some(level),
                    peak_bytes: Some(9000 * MIB),
                    reserved_bytes: self.device_mib.map(|_| 9000 * MIB),
                    device: self
                        .device_mib
                        .map(|mib| DeviceUsage { used_bytes: mib * MIB, total_bytes: 20000 * MIB }),
                    ..Step::default()
                }))
                .unwrap();
        }
        writer.flush().unwrap();
        if self.evidence != EvidenceKind::Trial {
            let mut bytes = fs::read(writer.path()).unwrap();
            append_rehearsal(&mut bytes, &self.job(), Some(NEED), &[]).unwrap();
            fs::write(writer.path(), bytes).unwrap();
        }
    }

    fn job(self) -> Job {
        let layout = Some(Layout { dp: 2, mbs: self.mbs, ..Layout::default() });
        if !self.states_its_model {
            return Job { layout, ..Job::default() };
        }
        let model = ModelSizes {
            num_layers: Some(4),
            hidden_size: Some(2048),
            num_attention_heads: Some(16),
            vocab_size: Some(32000),
            seq_length: Some(4096),
            ..ModelSizes::default()
        };
        Job { model, layout, global_batch_size: Some(4), ..Job::default() }
    }
}

const AS_RUN: &str = "--tp 1 --pp 1 --mbs 2";

#[test]
fn a_rehearsals_memory_counts_and_its_times_never_do() {
    let desk = Desk::new();
    REHEARSAL.write(&desk, "rehearsal");
    Captured { call_ms: 900, ..REHEARSAL }.write(&desk, "slow");
    Captured { evidence: EvidenceKind::Solo, call_ms: 900, ..REHEARSAL }.write(&desk, "solo");
    let document = desk.json(&format!("simulate rehearsal {AS_RUN}"));
    let result = &document["results"][0];
    assert_close(&result["needed_mib"], &(NEED.total_bytes() / MIB).into());
    assert_eq!((&result["rehearsed"], &result["basis"]), (&true.into(), &"extrapolated".into()));
    assert!(
        document["first_answer"] == true && document["notes"].to_string().contains("no time is measured")
    );
    assert_eq!(desk.json(&format!("simulate slow {AS_RUN}")), document);
    let solo = &desk.results(&format!("simulate solo {AS_RUN}"))[0];
    assert!(solo["rests_on"]["time"] == "solo" && number(&solo["time_ms"]) >= 12.0 * 900.0, "{solo}");

    // Half the micro-batch keeps half of what the rehearsed blocks kept, and not of what the formulas say.
    let smaller = &desk.results("simulate rehearsal --tp 1 --pp 1 --mbs 1 --detail")[0];
    let activations = number(&smaller["stages"][0]["memory_mib"]["activations"]);
    assert!((2600.0..3300.0).contains(&activations) && smaller["rehearsed"] == false, "{smaller}");

    let found = desk.results("search rehearsal --top all --memory-limit 10699");
    assert!(!found.is_empty() && found.iter().all(|result| result["rehearsed"] == false));
    assert!(
        desk.results("search rehearsal --top all --memory-limit 10700")
            .iter()
            .any(|r| r["rehearsed"] == true)
    );
    assert!(
        desk.json("next rehearsal")["next"]["reason"].as_str().unwrap().contains("no layout is timed yet")
    );
    desk.refuses("search rehearsal --cost-model tinker", "needs a timed profile");
}

#[test]
fn a_real_run_overrules_a_rehearsal() {
    let desk = Desk::new();
    REHEARSAL.write(&desk, "rehearsal");
    TRIAL.write(&desk, "trial");
    Captured { runs_out_of_memory: true, ..TRIAL }.write(&desk, "failure");
    let result = &desk.results(&format!("simulate trial rehearsal {AS_RUN}"))[0];
    assert_close(&result["memory_mib"], &9000.into());
    assert_close(&result["time_ms"], &120.into());
    let failed = &desk.results(&format!("simulate failure rehearsal {AS_RUN}"))[0];
    assert!(failed["fits"] == false && number(&failed["needed_mib"]) > 20000.0, "{failed}");
}

#[test]
fn a_rehearsed_plain_loop_gets_the_largest_micro_batch_that_fits_and_no_time() {
    let desk = Desk::new();
    Captured { states_its_model: false, ..REHEARSAL }.write(&desk, "rehearsal");
    let next = &desk.json("next rehearsal")["next"];
    // Each sample takes 3,000 MiB above 3,000, and the rehearsal found 1,700 more to be needed.
    assert_eq!((&next["mbs"], &next["recompute"], &next["time_ms"]), (&4.into(), &0.into(), &Value::Null));
    assert_close(&next["memory_mib"], &16700.into());
}

#[test]
fn an_npu_is_an_npu_on_any_back_end() {
    let desk = Desk::new();
    let priced = |folder: &str, backend, chip| {
        Captured { backend, chip, ..TRIAL }.write(&desk, folder);
        desk.results(&format!("simulate {folder} --tp 2 --pp 1"))
    };
    let native = priced("native", "torch-npu", "Ascend910Z");
    assert_eq!(priced("python", "torch", "Ascend910Z"), native);
    assert_ne!(priced("gpu", "torch", "NVIDIA Z"), native);
}

#[test]
fn times_from_one_device_are_scaled_to_another() {
    let desk = Desk::new();
    TRIAL.write(&desk, "trial");
    let own = desk.json(&format!("simulate trial {AS_RUN}"));
    assert_eq!((&own["device"], &own["memory_limit_mib"]), (&"910b2".into(), &20000.0.into()));
    let document = desk.json(&format!("simulate trial {AS_RUN} --device 910b4"));
    let (own, other) = (&own["results"][0], &document["results"][0]);
    // Its arithmetic takes 1.44 times as long, and its memory twice.
    let ratio = number(&other["time_ms"]) / number(&own["time_ms"]);
    assert!((1.25..2.0).contains(&ratio) && other["basis"] == "extrapolated", "{ratio}");
    assert_eq!(other["memory_mib"], own["memory_mib"]);
    assert!(document["notes"].to_string().contains("scaled to the rates of 910b4"));
}

#[test]
fn a_capture_names_its_device_or_the_plan_says_that_it_could_not() {
    let desk = Desk::new();
    Captured { chip: "Ascend910_9391", ..TRIAL }.write(&desk, "known");
    Captured { chip: "Ascend910Z", ..TRIAL }.write(&desk, "unknown");
    let simulate = |words: &str| desk.json(&format!("simulate {words} {AS_RUN}"));
    let (known, unknown) = (simulate("known"), simulate("unknown"));
    assert_eq!(known["device"], "a3");
    assert_eq!(known, simulate("known --memory-limit 20000"));
    assert_eq!(known, simulate("known --device a3 --memory-limit 20000"));
    assert!(unknown["notes"].to_string().contains("Ascend910Z is none of the named devices"));
    assert!(!simulate("unknown --device a3")["notes"].to_string().contains("none of the named"));
}

#[test]
fn a_real_run_of_a_rehearsed_layout_gives_every_rehearsal_its_margin() {
    let desk = Desk::new();
    REHEARSAL.write(&desk, "rehearsal");
    Captured { mbs: 1, ..REHEARSAL }.write(&desk, "other");
    Captured { device_mib: Some(12_000), ..TRIAL }.write(&desk, "trial");
    let other = "--tp 1 --pp 1 --mbs 1";
    assert_close(
        &desk.results(&format!("simulate other rehearsal {other}"))[0]["needed_mib"],
        &10_700.into(),
    );
    let checked = desk.json(&format!("simulate other rehearsal trial {other}"));
    assert_close(&checked["results"][0]["needed_mib"], &12_000.into());
    assert!(checked["notes"].to_string().contains("allow the measured 2500 MiB"), "{:#}", checked["notes"]);
}
