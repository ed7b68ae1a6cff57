//! Compares the preprocessor with the system compiler's, on random macros and conditions.

use super::expanded::FIRST_USER_FILE;
use super::preprocess;
use crate::CompileOptions;
use crate::source::input::Source;
use crate::source::lexer::lex;
use crate::source::target::Target;
use fastrand::Rng;
use std::process::Command;

fn pick(random: &mut Rng, choices: &str) -> String {
    random.choice(choices.split(' ').collect::<Vec<_>>()).unwrap().replace('~', " ")
}

/// Text whose brackets pair up. `own` are the words that a macro's parameters allow.
fn text(random: &mut Rng, own: &str, depth: usize) -> String {
    let part = |random: &mut Rng| match random.usize(..if depth > 2 { 3 } else { 6 }) {
        0 => pick(random, "A B C F G V x 1 + \"s\\n\""),
        1 | 2 => pick(random, own),
        3 => format!("F({})", text(random, own, depth + 1)),
        4 => format!("G({}, {})", text(random, own, depth + 1), text(random, own, depth + 1)),
        _ => format!("V({}{})", text(random, own, depth + 1), pick(random, " ,y ,y,A")),
    };
    (0..random.usize(..4)).map(|_| part(random)).collect::<Vec<_>>().join(" ")
}

fn condition(random: &mut Rng, depth: usize) -> String {
    match random.usize(..if depth > 3 { 1 } else { 5 }) {
        0 => pick(random, "0 1 2u 0x10 017 'a' 9223372036854775807 defined(A) defined~Z Z true"),
        1 => format!("{} {}", pick(random, "- ! +"), condition(random, depth + 1)),
        2 => format!(
            "({} ? {} : {})",
            condition(random, depth + 1),
            condition(random, depth + 1),
            condition(random, depth + 1)
        ),
        3 => format!("({} {})", condition(random, depth + 1), pick(random, "/~3 %~5 <<~2 >>~1")),
        _ => format!(
            "{} {} {}",
            condition(random, depth + 1),
            pick(random, "+ - * < >= == != & | ^ && ||"),
            condition(random, depth + 1)
        ),
    }
}

#[test]
fn it_gives_the_tokens_that_the_system_compiler_does() -> Result<(), Box<dyn std::error::Error>> {
    let (mut random, file) =
        (Rng::with_seed(5), tempfile::Builder::new().suffix(".cpp").tempfile()?);
    let target = Target { is_gpu: false, capability: 75, version: (13, 0), toolkit: vec![] };
    let mut compared = 0;
    for _ in 0..300 {
        let heads = [
            ("A", "y"),
            ("B", "y"),
            ("C", "y##1"),
            ("F(p)", "p p #p y##p"),
            ("G(p, q)", "p q p##q"),
            ("V(p, ...)", "p __VA_ARGS__ #__VA_ARGS__"),
        ];
        let defines: String = heads
            .map(|(head, own)| format!("#define {head} {}\n", text(&mut random, own, 2)))
            .concat();
        let text = format!(
            "{defines}#if {}\nyes\n#else\nno\n#endif\n{} ;",
            condition(&mut random, 0),
            text(&mut random, "y", 0)
        );
        std::fs::write(&file, &text)?;
        let theirs = Command::new("c++").args(["-E", "-P", "-w"]).arg(file.path()).output()?;
        // Such as for a paste that gives no token.
        if !theirs.status.success() {
            continue;
        }
        let (arena, source) =
            (bumpalo::Bump::new(), Source::from_text(&text, &CompileOptions::new())?);
        let (ours, outcome) = preprocess(&arena, &source, &target, &Default::default());
        // Compilers differ in the spaces that an empty macro leaves in a string.
        let ours = ours
            .tokens
            .iter()
            .filter(|token| token.file >= FIRST_USER_FILE)
            .map(|token| token.text.replace(' ', ""));
        let theirs = String::from_utf8(theirs.stdout)?;
        let theirs: Vec<_> = lex(&theirs).iter().map(|token| token.text.replace(' ', "")).collect();
        assert_eq!((outcome, ours.collect()), (Ok(()), theirs), "{text}");
        compared += 1;
    }
    assert!(compared > 200, "{compared}");
    Ok(())
}
