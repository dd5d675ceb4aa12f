//! The operators that are computed on the host, by their names without `aclnn` and `Inplace`.
//!
//! These are the ones from which jobs work out sizes, counts and masks. A kernel gives nothing where its
//! arguments are not what it expects.

mod elementwise;
mod indexing;
mod inputs;
mod ordering;
mod reductions;
pub mod routing;
mod shapes;

pub use inputs::Inputs;

use crate::operands::Values;

type One = fn(&Inputs) -> Option<Values>;
type Several = fn(&Inputs) -> Option<Vec<Values>>;

#[derive(Clone, Copy)]
pub enum Kernel {
    Unary(fn(f64) -> f64),
    /// Either side may be a scalar.
    Binary(fn(f64, f64) -> f64),
    /// Its third argument is a factor, `alpha`.
    Scaled(fn(f64, f64, f64) -> f64),
    /// It reduces the axes that its second argument names, or else all.
    Reduce(fn(&[f64]) -> f64),
    One(One),
    Several(Several),
    /// The size of its output is the number of true values in one argument.
    Masked {
        mask: usize,
        kernel: One,
    },
    /// The sizes of its outputs are those of its results.
    Resizing(Several),
}

pub fn named(stem: &str) -> Option<Kernel> {
    let families = [elementwise::named, reductions::named, shapes::named, indexing::named, ordering::named];
    families.iter().find_map(|family| family(stem))
}

impl Kernel {
    pub fn run(self, inputs: &Inputs) -> Option<Vec<Values>> {
        let result = match self {
            Self::Unary(function) => inputs.broadcast(0)?.mapv_into(function),
            Self::Binary(function) => elementwise::combine(inputs, function)?,
            Self::Scaled(function) => {
                let alpha = inputs.scalar(2)?;
                elementwise::combine(inputs, |left, right| function(left, right, alpha))?
            }
            Self::Reduce(function) => reductions::reduce(inputs.values(0)?, inputs.integers(1), function)?,
            Self::One(kernel) | Self::Masked { kernel, .. } => kernel(inputs)?,
            Self::Several(kernel) | Self::Resizing(kernel) => return kernel(inputs),
        };
        Some(vec![result])
    }
}

fn vector(values: impl IntoIterator<Item = f64>) -> Values {
    ndarray::Array1::from_iter(values).into_dyn()
}

/// A position counted from the end if it is negative, as in Python. It is nothing if it is out of range.
fn position(index: i64, size: usize) -> Option<usize> {
    let index = if index < 0 { index + size as i64 } else { index };
    usize::try_from(index).ok().filter(|&index| index < size)
}
