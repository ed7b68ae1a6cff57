//! Decides which branch of each `#if` is read, and what the compiler must check of that.

use super::condition;
use super::expanded::{Role, UnknownVersion};
use super::files::Include;
use super::macros::source_error;
use super::reader::{Conditional, Reader};
use super::system::standard_macro;
use crate::Result;
use crate::source::headers;
use crate::source::lexer::{Kind, Token};

/// What the compiler's log has before the number of a condition that was misjudged.
pub(crate) const MISJUDGED: &str = "devsession_misjudged_";

/// Macros that both compilers define. They stay unexpanded here, since extraction looks for their names.
const BUILT_IN: &str = "__host__ __device__ __global__ __shared__ __constant__ __managed__ __align__ \
    __forceinline__ __launch_bounds__ __grid_constant__ __has_include __FILE__ __LINE__ __COUNTER__ assert NULL";

impl<'a> Reader<'a, '_> {
    /// Moves the innermost conditional on to the branch that this directive starts.
    pub(super) fn branch(&mut self, name: Token<'a>, operands: &[Token<'a>]) -> Result<()> {
        let Some(Conditional { decided, tests_unknown_version, .. }) = self.conditionals.pop()
        else {
            return Ok(());
        };
        let unknown_versions = self.out.unknown_versions.len();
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
        let tests_unknown_version =
            tests_unknown_version || self.out.unknown_versions.len() > unknown_versions;
        self.conditionals.push(Conditional {
            active,
            decided: decided || active,
            tests_unknown_version,
        });
        Ok(())
    }

    fn judge(&mut self, operands: &[Token<'a>]) -> Result<bool> {
        let mut test = self.evaluated(operands)?;
        if self.define_standard_macros(&test)? {
            test = self.evaluated(operands)?;
        }
        let seems = condition::holds(&test)?;
        let unknown: Vec<_> =
            test.iter().filter(|token| condition::is_name(token)).map(|name| name.text).collect();
        if unknown.is_empty() {
            return Ok(seems);
        }
        let (condition, place) = (self.checks, self.place());
        let holds = seems != self.flipped.contains(&condition);
        self.checks += 1;
        let (left_out, year) = (&self.out.left_out, self.source.options.standard_year());
        let guard = self.guard_ahead();
        let mut owners = unknown.iter().filter_map(|name| {
            let standard =
                standard_macro(name, left_out, year).map(|_| "the system's headers".into());
            let library = || {
                let is_guard = guard == Some(name);
                Some(format!(
                    "<{}>",
                    self.libraries.definer(name, is_guard, left_out, self.target)?
                ))
            };
            Some((name, standard.or_else(library)?))
        });
        if let Some((name, header)) = owners.next() {
            self.out.unknown_versions.push(UnknownVersion {
                condition,
                place,
                name: name.to_string(),
                header,
            });
        }
        self.out.asked_compiler |=
            self.passed_header || unknown.iter().any(|name| name.starts_with("__"));
        self.out.unknown.extend(unknown);
        let test: Vec<_> = test.iter().map(|token| token.text).collect();
        let not = if holds { "!" } else { "" };
        self.emit_directive(
            format!("#if {not}({})\n#error {MISJUDGED}{condition}\n#endif", test.join(" ")),
            Role::Always,
        );
        Ok(holds)
    }

    /// The macro that the next line defines as nothing, as an include guard does.
    fn guard_ahead(&self) -> Option<&'a str> {
        let open = self.open.last()?;
        let [mark, define, name, rest @ ..] = open.tokens.get(open.at..)? else { return None };
        let is_empty = rest.first().is_none_or(|next| next.starts_line);
        ([mark.text, define.text] == ["#", "define"] && is_empty).then_some(name.text)
    }

    fn evaluated(&mut self, operands: &[Token<'a>]) -> Result<Vec<Token<'a>>> {
        self.macros.in_condition = true;
        let expanded = self.macros.expanded(operands);
        self.macros.in_condition = false;
        self.answer_questions(&expanded?)
    }

    /// Defines each unknown name in a test that the system's headers would have, and returns whether there was
    /// one. A macro whose value is not known stands for itself.
    fn define_standard_macros(&mut self, test: &[Token<'a>]) -> Result<bool> {
        let names = test.iter().filter(|token| {
            condition::is_name(token) && !self.macros.defined.contains_key(token.text)
        });
        let lines: String = names
            .filter_map(|&Token { text: name, .. }| {
                let value =
                    standard_macro(name, &self.out.left_out, self.source.options.standard_year())?;
                Some(format!("{name} {}\n", value.unwrap_or(name)))
            })
            .collect();
        self.define_privately(&lines).map(|()| !lines.is_empty())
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
                        .ok_or_else(|| source_error("`__has_include` needs a header"))?;
                    (
                        close + 1,
                        Some(
                            self.find(&include).is_some()
                                || headers::exists(&include.name, self.target),
                        ),
                    )
                }
                _ => (
                    1,
                    (is_known(first.text)
                        && !self
                            .macros
                            .defined
                            .get(first.text)
                            .is_some_and(|own| own.private && first.frozen))
                    .then_some(false),
                ),
            };
            match answer {
                Some(answer) => {
                    test.push(self.macros.new_token(if answer { "1" } else { "0" }, first)?)
                }
                None => test.extend(&rest[..len]),
            }
            rest = &rest[len..];
        }
        Ok(test)
    }
}
