//! Operators in which each element of the output depends on the same element of the inputs.

use super::{Inputs, Kernel};
use crate::operands::Values;

pub fn named(stem: &str) -> Option<Kernel> {
    let kernel = match stem {
        "Cast" => Kernel::Unary(|x| x),
        "Abs" => Kernel::Unary(f64::abs),
        "Neg" => Kernel::Unary(|x| -x),
        "Sign" => Kernel::Unary(|x| if x == 0.0 { 0.0 } else { x.signum() }),
        "Ceil" => Kernel::Unary(f64::ceil),
        "Floor" => Kernel::Unary(f64::floor),
        "Round" => Kernel::Unary(f64::round_ties_even),
        "Trunc" => Kernel::Unary(f64::trunc),
        "Exp" => Kernel::Unary(f64::exp),
        "Log" => Kernel::Unary(f64::ln),
        "Log2" => Kernel::Unary(f64::log2),
        "Sqrt" => Kernel::Unary(f64::sqrt),
        "Reciprocal" => Kernel::Unary(f64::recip),
        "IsFinite" => Kernel::Unary(|x| x.is_finite().into()),
        "IsInf" => Kernel::Unary(|x| x.is_infinite().into()),
        "IsNegInf" => Kernel::Unary(|x| (x == f64::NEG_INFINITY).into()),
        "IsPosInf" => Kernel::Unary(|x| (x == f64::INFINITY).into()),
        "LogicalNot" => Kernel::Unary(|x| (x == 0.0).into()),
        "BitwiseNot" => Kernel::One(bitwise_not),
        "Add" | "Adds" | "AddV3" => Kernel::Scaled(|x, y, alpha| x + alpha * y),
        "Sub" | "Subs" => Kernel::Scaled(|x, y, alpha| x - alpha * y),
        "Rsub" | "Rsubs" => Kernel::Scaled(|x, y, alpha| y - alpha * x),
        "DivMod" | "DivMods" => Kernel::One(divide_and_round),
        "Clamp" | "ClampTensor" => Kernel::One(clamp),
        "SWhere" => Kernel::One(|inputs| choose(inputs.broadcast(2)?, inputs.values(0)?, inputs.values(1)?)),
        "MaskedFillScalar" | "MaskedFillTensor" => {
            Kernel::One(|inputs| choose(inputs.broadcast(0)?, inputs.values(1)?, inputs.values(2)?))
        }
        _ => Kernel::Binary(binary(stem)?),
    };
    Some(kernel)
}

/// The endings of these names only say which sides are scalars.
fn binary(stem: &str) -> Option<fn(f64, f64) -> f64> {
    let name = stem.trim_end_matches("Tensor").trim_end_matches("Scalar").trim_end_matches("Tensor");
    let function: fn(f64, f64) -> f64 = match name {
        "Mul" | "Muls" => |x, y| x * y,
        "Div" | "Divs" => |x, y| x / y,
        "FloorDivide" | "FloorDivides" => |x, y| (x / y).floor(),
        "Remainder" => |x, y| x - y * (x / y).floor(),
        "Fmod" => |x, y| x % y,
        "Pow" => f64::powf,
        "Maximum" | "ClampMin" => f64::max,
        "Minimum" | "ClampMax" => f64::min,
        "Eq" => |x, y| (x == y).into(),
        "Ne" => |x, y| (x != y).into(),
        "Lt" => |x, y| (x < y).into(),
        "Le" => |x, y| (x <= y).into(),
        "Gt" => |x, y| (x > y).into(),
        "Ge" => |x, y| (x >= y).into(),
        "LogicalAnd" => |x, y| (x != 0.0 && y != 0.0).into(),
        "LogicalOr" => |x, y| (x != 0.0 || y != 0.0).into(),
        "LogicalXor" => |x, y| ((x != 0.0) != (y != 0.0)).into(),
        "BitwiseAnd" => |x, y| (x as i64 & y as i64) as f64,
        "BitwiseOr" => |x, y| (x as i64 | y as i64) as f64,
        "BitwiseXor" => |x, y| (x as i64 ^ y as i64) as f64,
        _ => return None,
    };
    Some(function)
}

pub fn combine(inputs: &Inputs, function: impl Fn(f64, f64) -> f64) -> Option<Values> {
    let mut result = inputs.broadcast(0)?;
    result.zip_mut_with(&inputs.values(1)?.broadcast(inputs.shape)?, |x, &y| *x = function(*x, y));
    Some(result)
}

fn bitwise_not(inputs: &Inputs) -> Option<Values> {
    let all_bits = if inputs.dtype(0)? == null_cann::Dtype::Bool { 1.0 } else { -1.0 };
    Some(inputs.values(0)?.mapv_into(|x| all_bits - x))
}

fn divide_and_round(inputs: &Inputs) -> Option<Values> {
    let roundings: [fn(f64) -> f64; 3] = [|x| x, f64::trunc, f64::floor];
    let round = roundings.get(inputs.integer(2)? as usize)?;
    combine(inputs, |x, y| round(x / y))
}

fn clamp(inputs: &Inputs) -> Option<Values> {
    let mut result = inputs.broadcast(0)?;
    if let Some(least) = inputs.values(1) {
        result.zip_mut_with(&least, |x, &least| *x = x.max(least));
    }
    if let Some(most) = inputs.values(2) {
        result.zip_mut_with(&most, |x, &most| *x = x.min(most));
    }
    Some(result)
}

fn choose(mut otherwise: Values, condition: Values, if_true: Values) -> Option<Values> {
    let shape = otherwise.raw_dim();
    let elements = ndarray::Zip::from(&mut otherwise)
        .and(condition.broadcast(shape.clone())?)
        .and(if_true.broadcast(shape)?);
    elements.for_each(|result, &condition, &value| {
        if condition != 0.0 {
            *result = value;
        }
    });
    Some(otherwise)
}
