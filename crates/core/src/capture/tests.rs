use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The bytes of a closed capture, and the length at which each of its steps is whole.
fn written(steps: &[Vec<Call>]) -> (Vec<u8>, Vec<usize>) {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(folder.path(), &Header::default(), MAX_BYTES).unwrap();
    let mut ends = Vec::new();
    for (index, calls) in steps.iter().enumerate() {
        calls.iter().for_each(|call| writer.call(call).unwrap());
        writer.record(Record::Step(&Step { index: index as u64, ..Step::default() })).unwrap();
        writer.flush().unwrap();
        ends.push(fs::metadata(writer.path()).unwrap().len() as usize);
    }
    writer.record(Record::Closed).unwrap();
    writer.flush().unwrap();
    (fs::read(writer.path()).unwrap(), ends)
}

fn parse(bytes: &[u8]) -> Result<Capture, Error> {
    Capture::parse(Path::new("x.pacap"), bytes)
}

fn any_call() -> impl Strategy<Value = Call> {
    any::<(u32, u64, Option<u64>, Option<i64>)>().prop_map(|(module, ns, bytes, change_bytes)| Call {
        module,
        pass: Pass::Backward,
        micro_batch: Some(module),
        start_ns: ns,
        duration_ns: ns,
        recompute_ns: ns,
        overlapped: true,
        entry_bytes: bytes,
        change_bytes,
        peak_bytes: bytes,
        reserved_growth_bytes: bytes,
        prior_peak_bytes: bytes,
    })
}

fn any_steps() -> impl Strategy<Value = Vec<Vec<Call>>> {
    prop::collection::vec(prop::collection::vec(any_call(), 0..4), 1..4)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_capture_cut_at_any_byte_reads_up_to_the_cut(steps in any_steps()) {
        let (bytes, ends) = written(&steps);
        let all: Vec<_> =
            steps.iter().enumerate().flat_map(|(step, calls)| calls.iter().map(move |c| (step, *c))).collect();
        let header_end = written(&[]).0.len() - b"\x08\x04null".len();
        for cut in 0..=bytes.len() {
            if cut < header_end {
                prop_assert!(matches!(parse(&bytes[..cut]), Err(Error::Headless(_))));
                continue;
            }
            let capture = parse(&bytes[..cut]).unwrap();
            let finished = ends.iter().filter(|end| **end <= cut).count();
            prop_assert_eq!(capture.steps.len(), finished);
            prop_assert!(all.starts_with(&capture.calls));
            prop_assert!(capture.calls.len() >= steps[..finished].iter().map(Vec::len).sum());
            prop_assert_eq!(capture.complete, cut == bytes.len());
            prop_assert_eq!(capture.damaged_at, None);
        }
    }
}

#[test]
fn unknown_kinds_and_a_zero_tail_are_passed_over() {
    let (mut bytes, ends) = written(&[vec![], vec![]]);
    bytes.splice(ends[0]..ends[0], *b"\xF0\x03new");
    bytes.extend([0; 64]);
    let capture = parse(&bytes).unwrap();
    assert_eq!((capture.steps.len(), capture.complete, capture.damaged_at), (2, true, None));
}

#[test]
fn damage_is_reported_with_what_came_before_it() {
    let (mut bytes, ends) = written(&[vec![], vec![]]);
    bytes[ends[1] - 1] = b'!';
    let capture = parse(&bytes).unwrap();
    assert_eq!((capture.steps.len(), capture.complete, capture.damaged_at), (1, false, Some(ends[0])));
}

#[test]
fn a_repeated_step_takes_over_the_calls_between() {
    let (bytes, ends) = written(&[vec![Call::default()]]);
    let first_step = &bytes[written(&[]).0.len() - 6..ends[0]];
    let capture = parse(&[&bytes[..ends[0]], first_step].concat()).unwrap();
    assert_eq!(capture.steps.len(), 1);
    assert_eq!(capture.calls, [(0, Call::default()); 2]);
}

#[test]
fn a_sample_of_a_long_capture_is_small_and_has_whole_steps() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.pacap");
    fs::write(&path, written(&vec![vec![Call::default(); 300]; 1000]).0).unwrap();
    let sample = Capture::read_part(&path, Extent::Sample).unwrap();
    assert_eq!((sample.calls.len(), sample.steps.len(), sample.complete), (55 * 300, 128, true));
    assert_eq!(sample.steps.last().unwrap().index, 999);
}

#[test]
fn a_sample_of_many_ranks_reaches_both_ends() {
    let folder = tempfile::tempdir().unwrap();
    (0..1000).for_each(|rank| fs::write(folder.path().join(format!("rank{rank}-5-1.pacap")), "").unwrap());
    let sample = sample_captures(folder.path(), 1000).unwrap();
    assert_eq!(sample.len(), 32);
    assert!(
        ["rank0-5-1.pacap", "rank999-5-1.pacap"]
            .iter()
            .all(|name| sample.contains(&folder.path().join(name)))
    );
}

#[test]
fn foreign_and_newer_files_are_named() {
    assert!(matches!(parse(b"step,loss\n1,2.5\n"), Err(Error::Foreign(_))));
    let (mut bytes, _) = written(&[]);
    bytes[8] = 2;
    assert!(matches!(parse(&bytes), Err(Error::Newer { version: 2, .. })));
}

#[test]
fn a_capture_stops_at_its_limit_and_stays_readable() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(folder.path(), &Header::default(), 2000).unwrap();
    let mut write =
        |index| writer.record(Record::Step(&Step { index, ..Step::default() })).and(writer.flush());
    let kept = (0..100).take_while(|index| write(*index).is_ok()).count();
    assert!((1..100).contains(&kept));
    assert!(fs::metadata(writer.path()).unwrap().len() <= 2000);
    assert_eq!(Capture::read(writer.path()).unwrap().steps.len(), kept);
}
