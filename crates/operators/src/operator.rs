//! One operator: its type, and the shapes and data types of its tensors.

use profile_agent_core::device::DeviceKind;

use std::fmt::{self, Display};

/// A tensor's element type, under one name whichever profiler spelled it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DataType {
    name: &'static str,
    bytes: u8,
}

const SPELLINGS: [(DataType, &[&str]); 10] = [
    (DataType::BF16, &["bfloat16"]),
    (DataType::FP16, &["float16", "half"]),
    (DataType::FP32, &["float", "float32"]),
    (DataType { name: "fp64", bytes: 8 }, &["double", "float64"]),
    (DataType::FP8, &["hifloat8"]),
    (DataType { name: "int64", bytes: 8 }, &["uint64", "long", "long int", "long unsigned int"]),
    (DataType { name: "int32", bytes: 4 }, &["uint32", "int", "unsigned int"]),
    (DataType { name: "int16", bytes: 2 }, &["uint16", "short", "short int", "short unsigned int"]),
    (DataType { name: "int8", bytes: 1 }, &["uint8", "signed char", "unsigned char"]),
    (DataType { name: "bool", bytes: 1 }, &[]),
];

impl DataType {
    pub const BF16: Self = Self { name: "bf16", bytes: 2 };
    pub const FP16: Self = Self { name: "fp16", bytes: 2 };
    pub const FP32: Self = Self { name: "fp32", bytes: 4 };
    pub const FP8: Self = Self { name: "fp8", bytes: 1 };

    /// Reads `DT_BF16`, `c10::BFloat16`, `bf16` and the like.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let name = ["dt_", "c10::", "torch."].iter().find_map(|p| text.strip_prefix(p)).unwrap_or(&text);
        if name.starts_with("float8") {
            return Some(Self::FP8);
        }
        SPELLINGS.iter().find(|(own, others)| own.name == name || others.contains(&name)).map(|pair| pair.0)
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    pub fn bytes(self) -> f64 {
        f64::from(self.bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tensor {
    /// Empty for a scalar or an absent operand.
    pub shape: Vec<u64>,
    pub data_type: Option<DataType>,
}

impl Tensor {
    pub fn new(shape: &[u64], data_type: DataType) -> Self {
        Self { shape: shape.to_vec(), data_type: Some(data_type) }
    }

    pub fn elements(&self) -> f64 {
        self.shape.iter().map(|&size| size as f64).product()
    }

    /// Reads shapes such as `"4096,1024;1024"` with their types. `N/A` is no tensors.
    pub fn parse_list(shapes: &str, data_types: &str) -> Result<Vec<Self>, String> {
        let unquoted = |text: &str| text.trim().trim_matches(['"', '“', '”']).trim().to_owned();
        let (shapes, data_types) = (unquoted(shapes), unquoted(data_types));
        if shapes.eq_ignore_ascii_case(NO_SHAPES) {
            return Ok(Vec::new());
        }
        let mut data_types = data_types.split(';').map(DataType::parse);
        let tensor = |text: &str| {
            let sizes = text.split(',').map(str::trim).filter(|_| !text.trim().is_empty());
            // CANN writes a size that is not known until run time as -1 or -2.
            let size = |size: &str| if matches!(size, "-1" | "-2") { Ok(0) } else { size.parse() };
            let shape = sizes.map(size).collect::<Result<Vec<u64>, _>>().ok()?;
            let tensor = Self { shape, data_type: data_types.next().flatten() };
            (tensor.elements() <= MAX_ELEMENTS).then_some(tensor)
        };
        shapes.split(';').map(tensor).collect::<Option<_>>().ok_or_else(|| {
            let shown: String = shapes.chars().take(60).collect();
            format!("{shown:?} is not a list of shapes such as 4096,1024;1024, each below 2^63 elements")
        })
    }

    /// The shapes as MindSpeed stores them.
    pub fn shapes_text(tensors: &[Self]) -> String {
        let shape = |tensor: &Self| tensor.shape.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        match tensors {
            [] => NO_SHAPES.into(),
            _ => tensors.iter().map(shape).collect::<Vec<_>>().join(";"),
        }
    }

    pub fn types_text(tensors: &[Self]) -> String {
        tensors.iter().map(|t| t.data_type.map_or("", DataType::name)).collect::<Vec<_>>().join(";")
    }
}

const NO_SHAPES: &str = "N/A";
pub(super) const MAX_ELEMENTS: f64 = (1u64 << 63) as f64;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Operator {
    /// The profiler's name for the type, such as `MatMulV3` or `aten::mm`.
    pub kind: String,
    /// `AI_CORE`, `AI_VECTOR_CORE` and so on; `CPU` or `GPU` from a trace; empty for any.
    pub core: String,
    pub inputs: Vec<Tensor>,
    /// Empty where they are not known.
    pub outputs: Vec<Tensor>,
}

/// One device's part of an attention call.
#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub batch: u64,
    pub heads: u64,
    pub key_value_heads: u64,
    pub query_length: u64,
    pub key_length: u64,
    pub head_width: u64,
}

impl Operator {
    /// An operator of any type, all of whose tensors have one data type.
    pub fn new(kind: &str, inputs: &[&[u64]], outputs: &[&[u64]], data_type: DataType) -> Self {
        let tensors = |shapes: &[&[u64]]| shapes.iter().map(|shape| Tensor::new(shape, data_type)).collect();
        Self { kind: kind.into(), core: String::new(), inputs: tensors(inputs), outputs: tensors(outputs) }
    }

    /// The product of an `m` by `k` and a `k` by `n` matrix, whichever kernel computes it and however
    /// the two are stored.
    pub fn matmul(m: u64, k: u64, n: u64, data_type: DataType) -> Self {
        Self::new(ANY_PRODUCT, &[&[m, k], &[k, n]], &[&[m, n]], data_type)
    }

    /// Fused attention's forward pass, whichever kernel computes it.
    pub fn flash_attention(shape: AttentionShape, data_type: DataType) -> Self {
        let query = [shape.batch, shape.heads, shape.query_length, shape.head_width];
        let key = [shape.batch, shape.key_value_heads, shape.key_length, shape.head_width];
        Self::new(ANY_ATTENTION, &[&query, &key, &key], &[&query], data_type)
    }

    pub fn flash_attention_backward(shape: AttentionShape, data_type: DataType) -> Self {
        Self { kind: ANY_ATTENTION_BACKWARD.into(), ..Self::flash_attention(shape, data_type) }
    }

    /// It names a computation, not one profiler's kernel.
    pub(super) fn is_generic(&self) -> bool {
        [ANY_PRODUCT, ANY_ATTENTION, ANY_ATTENTION_BACKWARD].contains(&self.kind.as_str())
    }

    /// A collective's time is mostly the network's and the other ranks', so none is stored.
    pub fn is_communication(&self) -> bool {
        let kind = self.kind.to_ascii_lowercase();
        matches!(self.core.as_str(), "COMMUNICATION" | "HCCL")
            || ["hcom", "hccl", "nccl", "gloo:", "c10d::", "_c10d", "record_param_comms"]
                .iter()
                .any(|prefix| kind.starts_with(prefix))
    }

    pub fn processor(&self) -> Option<DeviceKind> {
        match self.core.as_str() {
            "" => None,
            "CPU" => Some(DeviceKind::Cpu),
            "GPU" => Some(DeviceKind::Gpu),
            _ => Some(DeviceKind::Npu),
        }
    }

    /// The first of MindSpeed's three data types among its tensors.
    pub fn precision(&self) -> Option<DataType> {
        let types = self.inputs.iter().chain(&self.outputs).filter_map(|tensor| tensor.data_type);
        types.into_iter().find(|found| [DataType::BF16, DataType::FP16, DataType::FP32].contains(found))
    }
}

const ANY_PRODUCT: &str = "any matmul";
const ANY_ATTENTION: &str = "any attention";
const ANY_ATTENTION_BACKWARD: &str = "any attention backward";

impl Display for Operator {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", self.kind, Tensor::shapes_text(&self.inputs))
    }
}
