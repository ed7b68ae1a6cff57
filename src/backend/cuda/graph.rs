//! Graphs, built node by node so that each node can be changed afterwards.
//!
//! Every function here needs the context to be current.

use super::api::{self, KernelNode, MemsetNode, call};
use super::api::{CUcontext, CUgraph, CUgraphExec, CUgraphNode, CUstream};
use super::repeat::Loop;
use super::strided;
use crate::backend::{Change, Node, Repeat, addresses};
use crate::types::grid::Geometry;
use crate::{Error, Result};
use smallvec::SmallVec;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const RELAXED_CAPTURE: c_int = 2;

type Nodes = SmallVec<[CUgraphNode; 1]>;

pub(super) struct Graph {
    context: CUcontext,
    template: CUgraph,
    executable: CUgraphExec,
    /// For each time that it holds our nodes, and for each of those, a chain of the driver's.
    rounds: Vec<Vec<Nodes>>,
    looped: Loop,
    /// The driver asks for that before the first launch of kernels that are switched, and after a change.
    needs_upload: AtomicBool,
}

/// One of the driver's nodes.
enum Part<'a> {
    Empty,
    Kernel(&'a KernelNode, &'a Geometry),
    Copy(&'a api::Copy3d),
    Fill(&'a MemsetNode),
    Child(CUgraph),
}

/// How many parts there are does not depend on addresses or values.
///
/// # Safety
/// A graph that the node names is live.
unsafe fn parts(node: &Node, each: &mut dyn FnMut(Part<'_>) -> Result<()>) -> Result<()> {
    match *node {
        Node::Empty => each(Part::Empty),
        Node::Launch { function, ref geometry, ref arguments } => {
            let Geometry { blocks, threads, shared_bytes, .. } = *geometry;
            let addresses = addresses(arguments);
            let (function, arguments, extra) = (function as _, addresses.as_ptr(), null());
            each(Part::Kernel(
                &KernelNode { function, blocks, threads, shared_bytes, arguments, extra },
                geometry,
            ))
        }
        Node::Copy { to, from, ref copy, direction } => {
            strided::copy_nodes([to, from], copy, direction, &mut |node| each(Part::Copy(node)))
        }
        Node::Fill { to, ref layout, pattern, width } => {
            strided::fill_nodes(to, layout, pattern, width, &mut |node| each(Part::Fill(node)))
        }
        // SAFETY: the caller's promise.
        Node::Graph(child) => each(Part::Child(unsafe { &*(child as *const Graph) }.template)),
    }
}

impl Graph {
    fn new(context: CUcontext) -> Self {
        let (template, executable, needs_upload) = (null_mut(), null_mut(), false.into());
        Self {
            context,
            template,
            executable,
            rounds: vec![],
            looped: Loop::default(),
            needs_upload,
        }
    }

    /// # Safety
    /// As for `Backend::build_graph`.
    pub unsafe fn build(context: CUcontext, nodes: &[Node], edges: &[Vec<usize>]) -> Result<Self> {
        let mut graph = Self::new(context);
        // SAFETY: the caller's promise.
        unsafe {
            call!(cuGraphCreate(&mut graph.template, 0))?;
            graph.add_round(graph.template, &[], nodes, edges)?;
            graph.instantiated()
        }
    }

    /// # Safety
    /// As for `Backend::build_graph`. Only kernels can be in more than one round of a pass.
    pub unsafe fn build_loop(
        context: CUcontext,
        nodes: &[Node],
        edges: &[Vec<usize>],
        repeat: &Repeat,
        rounds_in_a_pass: usize,
    ) -> Result<Self> {
        let mut graph = Self::new(context);
        // SAFETY: the caller's promise. Each node follows only nodes of its own graph.
        unsafe {
            call!(cuGraphCreate(&mut graph.template, 0))?;
            graph.looped = Loop::new(graph.template, context)?;
            graph.add_test(graph.template, &[], repeat)?;
            let (body, mut after) = (graph.looped.add_body(graph.template, context)?, Nodes::new());
            for round in 0..rounds_in_a_pass {
                let ends = graph.add_round(body, &after, nodes, edges)?;
                if round > 0 {
                    graph.looped.add_switches(graph.rounds[round].iter().flatten().copied())?;
                }
                after =
                    graph.add_test(body, if ends.is_empty() { &after } else { &ends }, repeat)?;
            }
            let graph = graph.instantiated()?;
            // Only now are the tests' switches known.
            graph.change(Change::Repeat(repeat)).map(|()| graph)
        }
    }

    /// # Safety
    /// The template is live.
    unsafe fn instantiated(mut self) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut self.executable, self.template, 0)) }?;
        Ok(self)
    }

    /// Adds all of our nodes, and returns the last of the driver's.
    ///
    /// # Safety
    /// As for `add`.
    unsafe fn add_round(
        &mut self,
        to: CUgraph,
        after: &[CUgraphNode],
        nodes: &[Node],
        edges: &[Vec<usize>],
    ) -> Result<Nodes> {
        let (mut chains, mut is_end) = (Vec::<Nodes>::new(), vec![true; nodes.len()]);
        for (node, earlier) in nodes.iter().zip(edges) {
            earlier.iter().for_each(|&earlier| is_end[earlier] = false);
            let before: Nodes =
                earlier.iter().filter_map(|&earlier| chains[earlier].last().copied()).collect();
            // SAFETY: the caller's promise.
            chains.push(unsafe {
                self.add_chain(to, if before.is_empty() { after } else { &before }, node)
            }?);
        }
        let ends =
            chains.iter().zip(is_end).filter_map(|(chain, is_end)| chain.last().filter(|_| is_end));
        let ends = ends.copied().collect();
        self.rounds.push(chains);
        Ok(ends)
    }

    /// # Safety
    /// As for `add`.
    unsafe fn add_test(
        &mut self,
        to: CUgraph,
        after: &[CUgraphNode],
        repeat: &Repeat,
    ) -> Result<Nodes> {
        let test = self.looped.test(self.looped.tests.len(), repeat);
        // SAFETY: the caller's promise.
        unsafe { self.add_chain(to, after, &test) }.inspect(|added| self.looped.tests.extend(added))
    }

    /// # Safety
    /// As for `add`.
    unsafe fn add_chain(&self, to: CUgraph, after: &[CUgraphNode], node: &Node) -> Result<Nodes> {
        let mut chain = Nodes::new();
        // SAFETY: the caller's promise.
        unsafe {
            parts(node, &mut |part| {
                let after = chain.last().map_or(after, std::slice::from_ref);
                self.add(to, after, part).map(|added| chain.push(added))
            })
        }?;
        Ok(chain)
    }

    /// # Safety
    /// What the part names is live, and `after` are nodes of `to`.
    unsafe fn add(
        &self,
        to: CUgraph,
        after: &[CUgraphNode],
        part: Part<'_>,
    ) -> Result<CUgraphNode> {
        let (mut node, count, context) = (null_mut(), after.len(), self.context);
        let after = if count == 0 { null() } else { after.as_ptr() };
        // SAFETY: the caller's promise; the output is a local.
        unsafe {
            match part {
                Part::Empty => call!(cuGraphAddEmptyNode(&mut node, to, after, count)),
                Part::Kernel(kernel, _) => {
                    call!(cuGraphAddKernelNode(&mut node, to, after, count, kernel))
                }
                Part::Copy(copy) => {
                    call!(cuGraphAddMemcpyNode(&mut node, to, after, count, copy, context))
                }
                Part::Fill(fill) => {
                    call!(cuGraphAddMemsetNode(&mut node, to, after, count, fill, context))
                }
                Part::Child(child) => {
                    call!(cuGraphAddChildGraphNode(&mut node, to, after, count, child))
                }
            }?;
            if let Part::Kernel(_, geometry) = part {
                for api::LaunchAttribute { id: [id, _], value } in api::attributes(geometry) {
                    call!(cuGraphKernelNodeSetAttribute(node, id, value.as_ptr()))?;
                }
            }
        }
        Ok(node)
    }

    /// # Safety
    /// As for `Backend::change_graph`.
    pub unsafe fn change(&self, change: Change<'_>) -> Result<()> {
        self.needs_upload.store(self.rounds.len() > 1, Relaxed);
        // SAFETY: the caller's promise.
        let set = |chain: &[CUgraphNode], node: &Node| unsafe { self.set(chain, node) };
        match change {
            Change::Node(index, node) => {
                self.rounds.iter().try_for_each(|chains| set(&chains[index], node))
            }
            Change::Repeat(repeat) => {
                let mut tests = self.looped.tests.chunks(1).enumerate();
                tests.try_for_each(|(index, test)| set(test, &self.looped.test(index, repeat)))
            }
        }
    }

    /// # Safety
    /// The chain was added for a node that differs from this one only in addresses and values.
    unsafe fn set(&self, chain: &[CUgraphNode], node: &Node) -> Result<()> {
        let (graph, context, mut nodes) = (self.executable, self.context, chain.iter());
        let mut set = |part: Part<'_>| {
            let node = *nodes.next().expect("it has as many parts as it had");
            // SAFETY: the caller's promise.
            unsafe {
                match part {
                    Part::Kernel(kernel, _) => {
                        call!(cuGraphExecKernelNodeSetParams(graph, node, kernel))
                    }
                    Part::Copy(copy) => {
                        call!(cuGraphExecMemcpyNodeSetParams(graph, node, copy, context))
                    }
                    Part::Fill(fill) => {
                        call!(cuGraphExecMemsetNodeSetParams(graph, node, fill, context))
                    }
                    Part::Empty | Part::Child(_) => Ok(()),
                }
            }
        };
        // SAFETY: the caller's promise.
        unsafe { parts(node, &mut set) }
    }

    /// # Safety
    /// As for `Backend::enqueue`.
    pub unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.needs_upload.load(Relaxed) {
                call!(cuGraphUpload(self.executable, stream))?;
                self.needs_upload.store(false, Relaxed);
            }
            call!(cuGraphLaunch(self.executable, stream))
        }
    }

    /// # Safety
    /// As for `Backend::capture_graph`.
    pub unsafe fn capture(
        context: CUcontext,
        stream: CUstream,
        work: &mut dyn FnMut(),
    ) -> Result<Option<Self>> {
        let (mut graph, mut count) = (Self::new(context), 0);
        // SAFETY: the caller's promise; the outputs are locals.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE))?;
            work();
            call!(cuStreamEndCapture(stream, &mut graph.template)).map_err(spoilt)?;
            call!(cuGraphGetNodes(graph.template, null_mut(), &mut count))?;
            (count > 0).then(|| graph.instantiated()).transpose()
        }
    }
}

fn spoilt(error: Error) -> Error {
    let Error::Driver { reason, code, .. } = error else { return error };
    let reason = format!(
        "it did what no graph can hold, such as waiting for its stream: {reason} (CUDA error \
         {code}); let it only queue work, or call `lend` between two replays"
    );
    Error::Unsupported { what: "recording this borrower", reason }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it owns both. The driver keeps what is still running.
        unsafe {
            if !self.executable.is_null() {
                api::cuGraphExecDestroy(self.executable);
            }
            if !self.template.is_null() {
                api::cuGraphDestroy(self.template);
            }
        }
    }
}
