//! One argument of an operator.

use std::sync::Arc;

use null_cann::Argument;

use super::View;

#[derive(Clone, Debug)]
pub enum Operand {
    Tensor(Arc<View>),
    Tensors(Vec<Arc<View>>),
    Scalar(f64),
    Integers(Vec<i64>),
    /// An array or a list that no kernel reads.
    Opaque,
    /// A plain C value, or the null of an absent handle. Only the bytes of its own type mean anything.
    Word(usize),
}

impl Operand {
    pub fn tensors(&self) -> &[Arc<View>] {
        match self {
            Self::Tensor(view) => std::slice::from_ref(view),
            Self::Tensors(views) => views,
            _ => &[],
        }
    }

    pub fn described(&self) -> Option<Argument> {
        match self {
            Self::Tensor(view) => Some(Argument::Tensor(view.described())),
            Self::Tensors(views) => {
                Some(Argument::Tensors(views.iter().map(|view| view.described()).collect()))
            }
            Self::Scalar(value) => Some(Argument::Scalar(format!("{value:?}"))),
            Self::Integers(values) => Some(Argument::Integers(values.clone())),
            Self::Opaque | Self::Word(_) => None,
        }
    }
}
