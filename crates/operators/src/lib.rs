//! The operator database: what each operator took, and what one with other shapes would take.
//!
//! ```no_run
//! use profile_agent_operators::{DataType, Database, Environment, Operator};
//! # fn main() -> anyhow::Result<()> {
//! let anywhere = Environment::default();
//! let mut database = Database::create("operator_history.db".as_ref())?;
//! database.import_path("trial".as_ref(), &anywhere)?;
//! let product = Operator::matmul(4096, 1024, 3072, DataType::BF16);
//! let prediction = database.predictor(&anywhere, None)?.predict(&product);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod calls;
mod curve;
mod database;
mod files;
mod kernel_details;
mod listed;
mod load;
mod operator;
mod predictor;
mod record;
mod source;
mod store;
mod trace;
mod work;

pub use calls::Profile;
pub use database::{Database, Imported};
pub use files::find_profiles;
pub use operator::{AttentionShape, DataType, Operator, Tensor};
pub use predictor::{Prediction, Predictor, Source};
pub use record::{Environment, Record};
pub use source::MAX_FILE_BYTES;
pub use store::SCHEMA_VERSION;
