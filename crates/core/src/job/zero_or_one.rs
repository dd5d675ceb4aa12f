//! Switches are written as 0 or 1, and read from those or from booleans.

use serde::{Deserialize, Deserializer, Serializer, de::Error};
use serde_json::Value;

pub fn serialize<S: Serializer>(value: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u8(u8::from(*value))
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Bool(value) => Ok(value),
        value if value == 0 => Ok(false),
        value if value == 1 => Ok(true),
        value => Err(D::Error::custom(format!("expected 0 or 1, not {value}"))),
    }
}
