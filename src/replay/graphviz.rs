//! A recording's steps and edges, for Graphviz to draw.

use super::recording::Recording;
use super::step::{Order, Step};
use crate::backend::Direction;
use crate::session::command::Command;
use std::collections::HashMap;
use std::fmt::Write;

/// A box has no more lines than this for its buffers, and no line is longer than this in characters.
const MAX_BUFFERS: usize = 8;
const MAX_LINE: usize = 120;

/// A line as it stands in a quoted label, where Graphviz gives `\` and `&` a meaning.
fn escape(line: &str) -> String {
    let mut escaped = String::new();
    for (count, character) in line.chars().enumerate().take(MAX_LINE + 1) {
        match character {
            _ if count == MAX_LINE => escaped.push('…'),
            '"' | '\\' => escaped.extend(['\\', character]),
            '&' => escaped.push_str("&amp;"),
            _ if character.is_control() => {
                escaped.extend(['\\'].into_iter().chain(character.escape_default()))
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

fn title(step: &Step) -> String {
    match &step.command {
        Command::Launch(launch) => launch.kernel.name().into(),
        Command::Copy { rows, direction, .. } => {
            let verb = match direction {
                Direction::Up { .. } => "upload",
                Direction::Down => "download",
                Direction::Across => "copy",
            };
            format!("{verb} {} bytes", rows.to.len())
        }
        Command::Fill { rows, .. } => format!("fill {} bytes", rows.len()),
        Command::Foreign(_) => "a borrower's work".into(),
    }
}

impl Recording {
    /// The graph in Graphviz's language: a box for each step with what it reads and writes, and an arrow to
    /// each step that waits for it. Buffers go by their labels, or else are numbered. Does not block.
    pub fn graphviz(&self) -> String {
        let mut text = String::from("digraph recording {\n    node [shape=box];\n");
        let mut numbers = HashMap::new();
        for (index, step) in self.steps.iter().enumerate() {
            let mut lines = vec![title(step)];
            for operand in step.operands.iter().take(MAX_BUFFERS) {
                let (key, next) = (operand.span.key, numbers.len() + 1);
                let label = self
                    .names
                    .label(self.stream.engine(), &operand.span)
                    .filter(|label| !label.is_empty());
                let name =
                    label.unwrap_or_else(|| format!("#{}", numbers.entry(key).or_insert(next)));
                lines.push(format!("{} {name}", if operand.write { "writes" } else { "reads" }));
            }
            let more = step.operands.len().saturating_sub(MAX_BUFFERS);
            lines.extend((more > 0).then(|| format!("and {more} more")));
            lines.extend(
                (step.order == Order::Everything)
                    .then(|| "may follow pointers, so runs alone".into()),
            );
            let lines: Vec<_> = lines.iter().map(|line| escape(line)).collect();
            _ = writeln!(text, "    step{index} [label=\"{}\"];", lines.join("\\n"));
            for earlier in self.edges[index].iter().rev() {
                _ = writeln!(text, "    step{earlier} -> step{index};");
            }
        }
        text + "}\n"
    }
}
