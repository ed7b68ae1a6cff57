//! Walks through the files, and obeys their directives.

use super::condition;
use super::expanded::{Call, Directive, Doubt, Expanded, FIRST_USER_FILE, Role};
use super::includes::{Files, Include};
use super::lexer::{Kind, Token, spell};
use super::macros::{Following, Macro, Macros, expand, mistake};
use crate::source::headers::{self, Origin};
use crate::source::input::Source;
use crate::source::target::Target;
use crate::source::text;
use crate::types::limits::INCLUDE_DEPTH;
use crate::{Error, Result};
use bumpalo::Bump;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

/// What the compiler's log has before the number of a condition that was misjudged.
pub(crate) const MISJUDGED: &str = "devsession_misjudged_";

/// Macros of both compilers, which are not expanded here because their uses mean something.
const BUILT_IN: &str = "__host__ __device__ __global__ __shared__ __constant__ __managed__ __align__ \
    __forceinline__ __launch_bounds__ __grid_constant__ __has_include __FILE__ __LINE__ __COUNTER__ assert NULL";

const NO_ASSERT: &str = "#undef assert\n#define assert(...) ((void)0)";

struct OpenFile<'a> {
    tokens: Rc<[Token<'a>]>,
    at: usize,
    path: Option<PathBuf>,
    file: u32,
    /// What a `#line` has added to its line numbers.
    shift: u32,
    /// How many conditionals were open at its start.
    conditionals: usize,
}

struct Conditional {
    active: bool,
    /// Whether no later branch can be taken.
    decided: bool,
    doubtful: bool,
}

struct Reader<'a, 's> {
    source: &'s Source,
    target: &'s Target,
    flipped: &'s BTreeSet<usize>,
    macros: Macros<'a>,
    files: Files<'a>,
    open: Vec<OpenFile<'a>>,
    conditionals: Vec<Conditional>,
    /// How many conditions were left for the compiler to check.
    checks: usize,
    /// Whether the compiler has been given a header of the toolkit's.
    passed_header: bool,
    undefined: HashSet<&'a str>,
    once: HashSet<PathBuf>,
    pushed: HashMap<&'a str, Vec<Option<Rc<Macro<'a>>>>>,
    /// The tokens of the call that is being expanded.
    written: Vec<Token<'a>>,
    /// The file and the line of the latest token or directive.
    place: (u32, u32),
    out: Expanded<'a>,
}

/// Returns what it got through, and the error that stopped it, if any. `flipped` numbers the
/// conditions that go the other way than they seem to.
pub(crate) fn preprocess<'a>(
    arena: &'a Bump,
    source: &Source,
    target: &Target,
    flipped: &BTreeSet<usize>,
) -> (Expanded<'a>, Result<()>) {
    // Reading the C++ library takes longer than reading most sources.
    let with_std = source.text.contains("std::") || source.text.contains("namespace std");
    let (expanded, outcome) = read(arena, source, target, flipped, with_std);
    let names_std = |token: &Token<'_>| token.text == "std" && token.file >= FIRST_USER_FILE;
    let is_wanted = expanded.tokens.iter().any(names_std)
        || source.options.instances.iter().any(|name| name.contains("std"));
    if is_wanted && !with_std {
        read(arena, source, target, flipped, true)
    } else {
        (expanded, outcome)
    }
}

fn read<'a>(
    arena: &'a Bump,
    source: &Source,
    target: &Target,
    flipped: &BTreeSet<usize>,
    with_std: bool,
) -> (Expanded<'a>, Result<()>) {
    let mut reader = Reader {
        source,
        target,
        flipped,
        macros: Macros::new(arena),
        files: Files::new(arena),
        open: vec![],
        conditionals: vec![],
        checks: 0,
        passed_header: false,
        undefined: HashSet::new(),
        once: HashSet::new(),
        pushed: HashMap::new(),
        written: vec![],
        place: (0, 0),
        out: Expanded::default(),
    };
    reader.out.files = vec!["<built in>".into(), "devsession/library.h".into()];
    let outcome = reader.run(with_std).map_err(|error| match error {
        Error::Compile { log, .. } => Error::Compile {
            name: source.name.clone(),
            log: format!("{}: error: {log}", reader.place()),
        },
        other => other,
    });
    reader.out.macros.extend(reader.macros.defined.keys());
    (reader.out, outcome)
}

impl<'a> Following<'a> for Reader<'a, '_> {
    fn macros(&mut self) -> &mut Macros<'a> {
        &mut self.macros
    }

    fn opens_arguments(&self) -> bool {
        self.open
            .last()
            .and_then(|open| open.tokens.get(open.at))
            .is_some_and(|next| next.text == "(")
    }

    fn take(&mut self) -> Result<Option<Token<'a>>> {
        let token = self.next()?;
        self.written.extend(token);
        Ok(token)
    }
}

impl<'a> Reader<'a, '_> {
    fn run(&mut self, with_std: bool) -> Result<()> {
        let Source { name, path, text, options, .. } = self.source;
        self.define_privately(&self.target.macros(options))?;
        let defines =
            options.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        let defines = defines.collect::<String>();
        if options.defines.iter().any(|(name, _)| name == "NDEBUG") {
            self.tell(NO_ASSERT.into(), Role::Always);
        }
        for (text, name, path) in [(&**text, &**name, path.clone()), (&defines, "<defines>", None)]
        {
            let file = self.name_file(name);
            self.push(self.files.tokens(text), file, path)?;
        }
        for library in [if with_std { headers::STD_NAMES } else { "" }, headers::C_NAMES] {
            self.push(self.files.tokens(library), FIRST_USER_FILE - 1, None)?;
        }

        while let Some(first) = self.next()? {
            if !self.macros.may_expand(&first) {
                self.out.tokens.push(first);
                continue;
            }
            (self.written, self.macros.used_private) = (vec![first], false);
            let expansion = expand(self, &[first])?;
            check_characters(&expansion)?;
            let frozen = expansion.iter().filter(|token| token.frozen).map(|token| token.text);
            let frozen = frozen.filter_map(|name| Some((name, self.macros.defined.get(name)?)));
            let frozen = frozen
                .filter(|(_, named)| !named.private)
                .map(|(name, named)| (name, named.text.clone()));
            let start = self.out.tokens.len();
            self.out.calls.push(Call {
                written: std::mem::take(&mut self.written),
                expansion: start..start + expansion.len(),
                is_private: self.macros.used_private,
                frozen: frozen.collect(),
            });
            let placed = |token| Token { file: first.file, line: first.line, ..token };
            self.out.tokens.extend(expansion.into_iter().map(placed));
        }
        Ok(())
    }

    fn place(&self) -> String {
        format!("{}:{}", self.out.files[self.place.0 as usize], self.place.1)
    }

    fn name_file(&mut self, name: &str) -> u32 {
        let name = text::quotable(name);
        let known =
            self.out.files[FIRST_USER_FILE as usize..].iter().position(|known| *known == name);
        known.map(|index| FIRST_USER_FILE + index as u32).unwrap_or_else(|| {
            self.out.files.push(name);
            self.out.files.len() as u32 - 1
        })
    }

    fn push(&mut self, tokens: Rc<[Token<'a>]>, file: u32, path: Option<PathBuf>) -> Result<()> {
        INCLUDE_DEPTH.check(self.open.len())?;
        // Skipping what an include guard leaves out takes little time, and no memory.
        let is_guarded = matches!(&tokens[..], [_, test, name, ..]
            if test.text == "ifndef" && self.macros.defined.contains_key(name.text));
        self.macros.spend(1 + tokens.len() / if is_guarded { 64 } else { 1 })?;
        self.open.push(OpenFile {
            tokens,
            at: 0,
            path,
            file,
            shift: 0,
            conditionals: self.conditionals.len(),
        });
        Ok(())
    }

    fn is_active(&self) -> bool {
        self.conditionals.last().is_none_or(|conditional| conditional.active)
    }

    /// The next token of running text, after obeying the directives before it.
    fn next(&mut self) -> Result<Option<Token<'a>>> {
        loop {
            let active = self.is_active();
            let Some(open) = self.open.last_mut() else { return Ok(None) };
            let Some(&token) = open.tokens.get(open.at) else {
                if self.conditionals.len() > open.conditionals {
                    return Err(mistake("an `#if` has no `#endif` before the end of the file"));
                }
                self.open.pop();
                continue;
            };
            open.at += 1;
            let (file, line) = (open.file, token.line.wrapping_add(open.shift));
            self.place = (file, line);
            if token.starts_line && token.text == "#" {
                let rest = open.tokens[open.at..].iter().take_while(|token| !token.starts_line);
                let rest: Vec<_> = rest.map(|&token| Token { file, line, ..token }).collect();
                open.at += rest.len();
                if let Some((name, operands)) = rest.split_first() {
                    self.directive(*name, operands)?;
                }
            } else if active {
                return check_characters(&[token]).map(|()| Some(Token { file, line, ..token }));
            }
        }
    }

    fn tell(&mut self, text: String, role: Role) {
        let (before, (file, line)) = (self.out.tokens.len(), self.place);
        self.out.directives.push(Directive { before, file, line, text, role });
    }

    fn directive(&mut self, name: Token<'a>, operands: &[Token<'a>]) -> Result<()> {
        if self.is_active() && !matches!(name.text, "error" | "warning" | "pragma") {
            check_characters(&[&[name], operands].concat())?;
        }
        match name.text {
            "if" | "ifdef" | "ifndef" => {
                let decided = !self.is_active();
                self.conditionals.push(Conditional { active: false, decided, doubtful: false });
                self.branch(name, operands)
            }
            "elif" | "elifdef" | "elifndef" | "else" | "endif" => {
                if self.open.last().is_some_and(|open| open.conditionals == self.conditionals.len())
                {
                    return Err(mistake(format!("`#{}` has no `#if`", name.text)));
                }
                self.branch(name, operands)
            }
            _ if !self.is_active() => Ok(()),
            "define" => {
                let name = self.macros.define(operands, false)?;
                self.restate(name);
                Ok(())
            }
            "undef" => {
                let name = operands.first().ok_or_else(|| mistake("`#undef` needs a name"))?.text;
                self.macros.defined.remove(name);
                self.restate(name);
                Ok(())
            }
            "include" | "include_next" => self.include(operands),
            "pragma" => {
                self.pragma(operands);
                Ok(())
            }
            "line" => self.renumber(operands),
            _ if name.kind == Kind::Number => self.renumber(&[&[name], operands].concat()),
            "warning" | "ident" => Ok(()),
            // It asks for a newer version of a library that is not used.
            "error" if self.conditionals.iter().any(|conditional| conditional.doubtful) => Ok(()),
            "error" => Err(mistake(format!("#error {}", spell(operands)))),
            other => Err(mistake(format!("`#{other}` is no directive"))),
        }
    }

    /// Tells the compiler what the macro is now.
    fn restate(&mut self, name: &'a str) {
        let definition = self.macros.defined.get(name).filter(|named| !named.private);
        let definition = definition.map(|named| format!("#define {}", named.text));
        self.undefined.insert(name);
        self.tell(format!("#undef {name}"), Role::Always);
        definition.into_iter().for_each(|text| self.tell(text, Role::Always));
    }

    /// Those that the source has defined itself stay as they are.
    fn define_privately(&mut self, lines: &str) -> Result<()> {
        let tokens = self.files.tokens(lines);
        let mut lines = tokens.chunk_by(|_, next| !next.starts_line);
        lines.try_for_each(|line| match self.macros.defined.contains_key(line[0].text) {
            true => Ok(()),
            false => self.macros.define(line, true).map(drop),
        })
    }

    /// Moves the innermost conditional on to the branch that this directive starts.
    fn branch(&mut self, name: Token<'a>, operands: &[Token<'a>]) -> Result<()> {
        let Some(Conditional { decided, doubtful, .. }) = self.conditionals.pop() else {
            return Ok(());
        };
        let doubts = self.out.doubts.len();
        let [not, defined] = [("!", Kind::Mark), ("defined", Kind::Word)]
            .map(|(text, kind)| Token { text, kind, ..name });
        let operand = &operands[..operands.len().min(1)];
        let active = match name.text {
            "endif" => return Ok(()),
            _ if decided => false,
            "else" => true,
            "if" | "elif" => self.judge(operands)?,
            "ifdef" | "elifdef" => self.judge(&[&[defined], operand].concat())?,
            _ => self.judge(&[&[not, defined], operand].concat())?,
        };
        let doubtful = doubtful || self.out.doubts.len() > doubts;
        self.conditionals.push(Conditional { active, decided: decided || active, doubtful });
        Ok(())
    }

    fn judge(&mut self, operands: &[Token<'a>]) -> Result<bool> {
        self.macros.in_condition = true;
        let expanded = self.macros.expanded(operands);
        self.macros.in_condition = false;
        let test = self.answer_questions(&expanded?)?;
        let seems = condition::holds(&test)?;
        let unknown: Vec<_> =
            test.iter().filter(|token| condition::is_name(token)).map(|name| name.text).collect();
        if unknown.is_empty() {
            return Ok(seems);
        }
        let (condition, place) = (self.checks, self.place());
        let holds = seems != self.flipped.contains(&condition);
        self.checks += 1;
        let mut owners = unknown
            .iter()
            .filter_map(|name| Some((name, headers::version_owner(name, &self.out.left_out)?)));
        if let Some((name, header)) = owners.next() {
            self.out.doubts.push(Doubt {
                condition,
                place,
                name: name.to_string(),
                header: header.into(),
            });
        }
        self.out.asked_compiler |=
            self.passed_header || unknown.iter().any(|name| name.starts_with("__"));
        self.out.unknown.extend(unknown);
        let test: Vec<_> = test.iter().map(|token| token.text).collect();
        let not = if holds { "!" } else { "" };
        self.tell(
            format!("#if {not}({})\n#error {MISJUDGED}{condition}\n#endif", test.join(" ")),
            Role::Always,
        );
        Ok(holds)
    }

    /// Replaces each `defined`, `__has_include` and name whose value is known by that value.
    fn answer_questions(&mut self, mut rest: &[Token<'a>]) -> Result<Vec<Token<'a>>> {
        let mut test = vec![];
        while let Some(&first) = rest.first() {
            let is_known =
                |name| self.macros.defined.contains_key(name) || self.undefined.contains(name);
            let texts: Vec<_> = rest.iter().take(4).map(|token| token.text).collect();
            let (len, answer) = match texts[..] {
                ["defined", "(", name, ")"] | ["defined", name, ..] => {
                    let is_built_in =
                        BUILT_IN.split(' ').any(|known| known == name) && !is_known(name);
                    let defined = self.macros.defined.contains_key(name) || is_built_in;
                    (
                        if texts[1] == "(" { texts.len() } else { 2 },
                        (defined || is_known(name)).then_some(defined),
                    )
                }
                ["__has_include", "(", ..] => {
                    let close = rest.iter().position(|token| token.text == ")").unwrap_or(1);
                    let include = Include::parse(&rest[2..])
                        .ok_or_else(|| mistake("`__has_include` needs a header"))?;
                    (
                        close + 1,
                        Some(
                            self.find(&include).is_some()
                                || headers::exists(&include.name, self.target),
                        ),
                    )
                }
                _ => (1, is_known(first.text).then_some(false)),
            };
            match answer {
                Some(answer) => test.push(self.macros.made(if answer { "1" } else { "0" }, first)?),
                None => test.extend(&rest[..len]),
            }
            rest = &rest[len..];
        }
        Ok(test)
    }

    fn find(&self, include: &Include) -> Option<PathBuf> {
        include.find(self.open.last()?.path.as_deref(), self.source)
    }

    fn include(&mut self, operands: &[Token<'a>]) -> Result<()> {
        let include = match Include::parse(operands) {
            Some(include) => include,
            None => Include::parse(&self.macros.expanded(operands)?)
                .ok_or_else(|| mistake("`#include` needs a name in quotes or in angle brackets"))?,
        };
        let Some(path) = self.find(&include) else { return self.include_system(include.name) };
        let real = path.canonicalize().map_err(|error| Error::file(&path, error))?;
        if self.once.contains(&real) {
            return Ok(());
        }
        let (tokens, file) = (self.files.read(&real)?, self.name_file(&path.to_string_lossy()));
        self.push(tokens, file, Some(path))
    }

    fn include_system(&mut self, name: String) -> Result<()> {
        let pass = |reader: &mut Self, name: &str, implied| {
            reader.passed_header = true;
            reader.tell(format!("#include <{name}>"), Role::Header { name: name.into(), implied });
        };
        match headers::origin(&name, self.target) {
            Origin::Missing => {
                let remedy = "name its folder in `CompileOptions::include_dir`";
                return Err(mistake(format!("the header \"{name}\" was not found; {remedy}")));
            }
            Origin::Device => pass(self, &name, false),
            Origin::Host if self.out.left_out.contains(&name) => {}
            Origin::Host => self.out.left_out.push(name.clone()),
        }
        headers::brought_by(&name, self.target).for_each(|brought| pass(self, brought, true));
        match &*name {
            "assert.h" | "cassert" if self.macros.defined.contains_key("NDEBUG") => {
                self.tell(NO_ASSERT.into(), Role::Always)
            }
            "cuda.h" => self.define_privately("CUDA_VERSION CUDART_VERSION\n__cuda_cuda_h__")?,
            "stdio.h" | "cstdio" | "iostream" | "fstream" | "string" => {
                self.define_privately(headers::STDIO_MACROS)?
            }
            "sys/param.h" => self.define_privately(headers::PARAM_MACROS)?,
            "errno.h" | "cerrno" => self.define_privately(headers::ERRNO_MACROS)?,
            _ => {}
        }
        if headers::brings_limits(&name) && self.once.insert(PathBuf::new()) {
            self.push(self.files.tokens(headers::LIMITS), FIRST_USER_FILE - 1, None)?;
        }
        Ok(())
    }

    fn pragma(&mut self, operands: &[Token<'a>]) {
        let texts: Vec<_> = operands.iter().map(|token| token.text).collect();
        let text = format!("#pragma {}", spell(operands));
        match texts[..] {
            ["once"] => {
                let path =
                    self.open.last().and_then(|open| open.path.as_ref()?.canonicalize().ok());
                self.once.extend(path);
            }
            // NVRTC has neither of these.
            ["push_macro", "(", name, ")"] => {
                let name = name.trim_matches('"');
                self.pushed.entry(name).or_default().push(self.macros.defined.get(name).cloned());
            }
            ["pop_macro", "(", name, ")"] => {
                let name = name.trim_matches('"');
                match self.pushed.get_mut(name).and_then(Vec::pop) {
                    Some(Some(earlier)) => _ = self.macros.defined.insert(name, earlier),
                    Some(None) if self.macros.defined.remove(name).is_some() => {}
                    _ => return,
                }
                self.restate(name);
            }
            ["pack", ..] => self.tell(text, Role::Always),
            _ => self.tell(text, Role::WithNextToken),
        }
    }

    fn renumber(&mut self, operands: &[Token<'a>]) -> Result<()> {
        let operands = self.macros.expanded(operands)?;
        let line = operands.first().and_then(|number| number.text.parse::<u32>().ok());
        let line = line.ok_or_else(|| mistake("`#line` needs a number"))?;
        let file = operands.get(1).map(|name| self.name_file(name.text.trim_matches('"')));
        if let Some(open) = self.open.last_mut() {
            open.shift = open.shift.wrapping_add(line).wrapping_sub(self.place.1).wrapping_sub(1);
            open.file = file.unwrap_or(open.file);
        }
        Ok(())
    }
}

/// Names a character that an editor shows as something else, or not at all.
fn check_characters(tokens: &[Token<'_>]) -> Result<()> {
    let stray = tokens.iter().find(|token| token.kind == Kind::Stray);
    let Some(character) = stray.and_then(|token| token.text.chars().next()) else { return Ok(()) };
    let what = match character {
        '\u{a0}' | '\u{202f}' | '\u{2007}' => "a no-break space",
        '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => "an invisible character",
        '\u{2018}'..='\u{201f}' => "a typographic quote",
        '\u{2010}'..='\u{2015}' | '\u{2212}' => "a typographic dash",
        char::REPLACEMENT_CHARACTER => "a byte that is not UTF-8, such as Latin-1's no-break space",
        _ if character.is_whitespace() => "an unusual space",
        _ => "a character that C++ does not allow",
    };
    let code = u32::from(character);
    Err(mistake(format!("this line holds {what} (U+{code:04X}); retype it in ASCII")))
}
