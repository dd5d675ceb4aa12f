use profile_agent_operators::{
    AttentionShape, DataType, Database, Environment, Operator, Predictor, Profile, Source,
};

use super::Bench;

const BF16: DataType = DataType::BF16;

// The made-up device: 2 µs a launch, 100 TFLOP/s, 1 TB/s.
fn product(m: u64, k: u64, n: u64) -> (Operator, f64) {
    (Operator::new("MatMulV3", &[&[m, k], &[n, k]], &[&[m, n]], BF16), 2.0 + (2 * m * k * n) as f64 / 1e8)
}

fn unary(kind: &str, size: u64, slowness: f64) -> (Operator, f64) {
    (Operator::new(kind, &[&[size]], &[&[size]], BF16), 2.0 + slowness * 4.0 * size as f64 / 1e6)
}

fn attention(length: u64) -> AttentionShape {
    AttentionShape {
        batch: 1,
        heads: 8,
        key_value_heads: 8,
        query_length: length,
        key_length: length,
        head_width: 128,
    }
}

fn device() -> Predictor {
    let mut calls = vec![product(4096, 1024, 2048), product(4096, 4096, 4096), product(2048, 512, 1024)];
    for size in [16, 1 << 20, 1 << 23, 1 << 26] {
        calls.extend([unary("Neg", size, 1.0), unary("Abs", size, 1.0), unary("Erf", size, 3.0)]);
    }
    let query: &[u64] = &[2048, 1, 1024];
    calls.push((Operator::new("FlashAttentionScore", &[query; 3], &[&[1, 8, 2048, 8], query], BF16), 250.0));
    let bench = Bench::new();
    let mut database = Database::create(&bench.path("ops.db")).unwrap();
    let mut profile = Profile::default();
    calls.into_iter().for_each(|(operator, duration_us)| profile.add(operator, duration_us));
    database.import(&profile, &Environment::default()).unwrap();
    database.predictor(&Environment::default(), None).unwrap()
}

fn assert_estimate(device: &Predictor, (operator, true_us): (Operator, f64), tolerance: f64) {
    let prediction = device.predict(&operator);
    assert_eq!(prediction.source, Source::Estimated, "{operator}");
    let ratio = prediction.duration_us.unwrap() / true_us;
    assert!((ratio - 1.0).abs() < tolerance, "{operator}: {ratio} of the true time");
}

#[test]
fn other_shapes_follow_the_work_they_do() {
    let device = device();
    for case in [
        product(4096, 2048, 2048),
        product(16384, 8192, 8192),
        unary("Erf", 1 << 24, 3.0),
        unary("Neg", 64, 1.0),
    ] {
        assert_estimate(&device, case, 0.1);
    }
    assert_estimate(&device, (Operator::flash_attention(attention(4096), BF16), 1000.0), 0.15);
}

#[test]
fn a_type_never_seen_is_priced_by_the_device() {
    let device = device();
    assert_estimate(&device, unary("Gelu", 1 << 25, 1.0), 0.35);
    assert_estimate(&device, (Operator::flash_attention_backward(attention(2048), BF16), 625.0), 0.15);
    // One row times a large matrix takes as long as reading the matrix.
    assert_estimate(&device, (Operator::matmul(1, 8192, 8192, BF16), 136.0), 0.35);
    assert_eq!(device.predict(&Operator::new("Mystery", &[], &[], BF16)).source, Source::Unknown);
}

#[test]
fn a_computation_is_found_under_any_kernels_name() {
    let device = device();
    let found =
        |operator| Some(device.predict(&operator)).filter(|p| p.source == Source::Measured)?.duration_us;
    assert_eq!(found(Operator::flash_attention(attention(2048), BF16)), Some(250.0));
    assert_eq!(found(Operator::matmul(4096, 1024, 2048, BF16)), Some(173.799));
    assert_eq!(found(Operator::matmul(4096, 1024, 2048, DataType::FP32)), None);
}
