//! The parts of PyTorch that the native hooks use.

use once_cell::sync::OnceCell;

use crate::interpreter::{Object, PyResult, Python, Raised, Ref, signals};

/// Bounds on the search for tensors in arguments and results.
const MAX_DEPTH: u32 = 4;
const MAX_ITEMS: isize = 64;

static TORCH: OnceCell<Torch> = OnceCell::new();

pub struct Torch {
    tensor: Object,
    graph_task_id: Object,
    is_grad_enabled: Object,
    pub queue_callback: Object,
    set_eval_frame: Object,
    /// A tensor of the agent's own; see `backward::before_nodes`.
    pub hook_carrier: Object,
    /// `_runtime/calls.py`, for what is too rare to need speed.
    pub returned_none: Object,
    pub describe_call: Object,
    /// Each is true, or not zero, under some tracer or transform. `is_unmeasured` has the last word.
    tracer_hints: [Object; 3],
    is_unmeasured: Object,
    pub names: Names,
}

pub struct Names {
    grad_fn: Object,
    base: Object,
    dataclass_fields: Object,
    dict: Object,
    pub backward_hooks: Object,
    pub register_hook_dict: Object,
}

impl Torch {
    /// Takes the parts from the attributes of `source`.
    pub fn bind(py: Python, source: Ref) -> PyResult<()> {
        let torch = Self {
            tensor: source.attribute(py, c"Tensor")?,
            graph_task_id: source.attribute(py, c"graph_task_id")?,
            is_grad_enabled: source.attribute(py, c"is_grad_enabled")?,
            queue_callback: source.attribute(py, c"queue_callback")?,
            set_eval_frame: source.attribute(py, c"set_eval_frame")?,
            hook_carrier: source.attribute(py, c"hook_carrier")?,
            returned_none: source.attribute(py, c"returned_none")?,
            describe_call: source.attribute(py, c"describe_call")?,
            tracer_hints: [
                source.attribute(py, c"is_jit_tracing")?,
                source.attribute(py, c"count_dispatch_modes")?,
                source.attribute(py, c"is_transforming")?,
            ],
            is_unmeasured: source.attribute(py, c"is_unmeasured")?,
            names: Names {
                grad_fn: py.name(c"grad_fn")?,
                base: py.name(c"_base")?,
                dataclass_fields: py.name(c"__dataclass_fields__")?,
                dict: py.name(c"__dict__")?,
                backward_hooks: py.name(c"_backward_hooks")?,
                register_hook_dict: py.name(c"_register_hook_dict")?,
            },
        };
        let _ = TORCH.set(torch);
        Ok(())
    }

    #[inline]
    pub fn get() -> Option<&'static Self> {
        TORCH.get()
    }

    /// The backward pass that this thread is in, or -1.
    #[inline]
    pub fn graph_task(&self, py: Python) -> PyResult<i64> {
        self.graph_task_id.call(py, &[])?.to_int(py)
    }

    #[inline]
    pub fn grad_enabled(&self, py: Python) -> PyResult<bool> {
        self.is_grad_enabled.call(py, &[])?.is_true(py)
    }

    /// Whether a tracer or a transform of `torch.func` is making this thread's calls.
    #[inline]
    pub fn is_traced(&self, py: Python) -> PyResult<bool> {
        for hint in &self.tracer_hints {
            if hint.call(py, &[])?.is_true(py)? {
                return self.call_python(py, *self.is_unmeasured, &[])?.is_true(py);
            }
        }
        Ok(false)
    }

    /// Calls the agent's own Python, which `torch.compile` must not take for the job's.
    pub fn call_python(&self, py: Python, function: Ref, arguments: &[Ref]) -> PyResult<Object> {
        let compiler = self.set_eval_frame.call(py, &[*py.none()])?;
        if compiler.is_none(py) {
            return function.call(py, arguments);
        }
        let result = function.call(py, arguments);
        py.keeping_error(|| self.set_eval_frame.call(py, &[*compiler]));
        result
    }

    /// Adds the autograd nodes that made the tensors in `value`, each once. Leaves have none, and so
    /// never get a hook, which would outlive the step.
    #[inline]
    pub fn collect_nodes(&self, py: Python, value: Ref, nodes: &mut Vec<Object>) -> PyResult<()> {
        // A tensor's subclass need not answer, which costs this module's backward alone.
        self.search(py, value, 0, nodes).or_else(|Raised| signals::tolerate(py))
    }

    fn search(&self, py: Python, value: Ref, depth: u32, nodes: &mut Vec<Object>) -> PyResult<()> {
        if value.is_instance(py, *self.tensor) {
            if self.add_node(py, value, nodes)? {
                // Writing in place to a view cuts its own node out of the graph, but not its base's.
                let base = value.get(py, *self.names.base)?;
                if !base.is_none(py) {
                    self.add_node(py, *base, nodes)?;
                }
            }
        } else if depth < MAX_DEPTH && !value.is_none(py) {
            let is_container =
                value.for_each(py, MAX_ITEMS, |item| self.search(py, item, depth + 1, nodes))?;
            let has = |name: &Object| value.class_has(py, **name);
            if !is_container && has(&self.names.dataclass_fields) && has(&self.names.dict) {
                self.search(py, *value.get(py, *self.names.dict)?, depth, nodes)?;
            }
        }
        Ok(())
    }

    fn add_node(&self, py: Python, tensor: Ref, nodes: &mut Vec<Object>) -> PyResult<bool> {
        let node = tensor.get(py, *self.names.grad_fn)?;
        let is_new = !node.is_none(py) && !nodes.iter().any(|known| **known == *node);
        if is_new {
            nodes.push(node);
        }
        Ok(is_new)
    }
}
