//! MindSpeed's and Tinker's formats, from captures whose figures are known.

mod captures;
mod links;
mod mindspeed;
mod tinker;
