//! Every `aclnn` operator, through two functions that know no signature.

mod catalog;
mod entry;
mod execute;
mod handles;
mod legacy;
mod matmul;
mod workspace;
