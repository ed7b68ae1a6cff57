//! What one process compiled, the next one loads, unless anything about it could be wrong.

use crate::support::*;
use devsession::{CompileOptions, Session};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

const SOURCE: &str =
    "#include \"value.h\"\n__global__ void k(int* out) { *out = VALUE + MORE; }\nint main() {}";

/// A source with a header, a home folder, and a process for each compile.
struct Project(tempfile::TempDir);

impl Project {
    /// In a child, it compiles the project that it is in and prints the result.
    fn new() -> Option<Self> {
        if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
            let session = Session::new().unwrap();
            let options =
                CompileOptions::new().define("MORE", std::env::var("MORE").unwrap_or("0".into()));
            let module = session.compile_file("main.cu", &options).unwrap();
            println!("stored {}.", stored(&session, &module, "k").unwrap());
            return None;
        }
        let project = Self(tempfile::tempdir().unwrap());
        fs::write(project.0.path().join("main.cu"), SOURCE).unwrap();
        project.set_value(1);
        Some(project)
    }

    fn set_value(&self, value: i32) {
        fs::write(self.0.path().join("value.h"), format!("#define VALUE {value}")).unwrap();
    }

    fn command(&self) -> Command {
        let mut command = this_test(Command::new(std::env::current_exe().unwrap()));
        command
            .current_dir(&self.0)
            .env_remove("DEVSESSION_CACHE")
            .env("XDG_CACHE_HOME", self.0.path().join("cache"));
        command
    }

    fn gives(&self, value: i32, environment: &[(&str, &str)]) {
        let printed = run(self.command().envs(environment.iter().copied()));
        assert!(printed.contains(&format!("stored {value}.")), "{printed}");
    }

    /// Each file with its inode, which changes when it is written again.
    fn entries(&self, folder: &str) -> Vec<(PathBuf, u64)> {
        let files = fs::read_dir(self.0.path().join(folder)).into_iter().flatten().flatten();
        files.map(|file| (file.path(), file.metadata().unwrap().ino())).collect()
    }
}

const USUAL: &str = "cache/devsession";

#[test]
fn the_next_process_loads_it_until_a_header_or_an_option_changes() {
    let Some(project) = Project::new() else { return };
    project.gives(1, &[]);
    let first = project.entries(USUAL);
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    assert_eq!(
        (first.len(), mode(&first[0].0), mode(first[0].0.parent().unwrap())),
        (1, 0o600, 0o700)
    );
    project.gives(1, &[]);
    assert_eq!(project.entries(USUAL), first);

    project.set_value(2);
    project.gives(2, &[]);
    project.gives(12, &[("MORE", "10")]);
    project.gives(2, &[("DEVSESSION_CHECK", "1")]);
    project.gives(2, &[("DEVSESSION_CHECK", "0")]);
    assert_eq!(project.entries(USUAL).len(), 4);
}

#[test]
fn a_damaged_or_foreign_entry_is_compiled_again() -> Outcome {
    let Some(project) = Project::new() else { return Ok(()) };
    project.gives(1, &[]);
    let (entry, _) = project.entries(USUAL).remove(0);
    let good = fs::read(&entry)?;
    project.gives(11, &[("MORE", "10")]);
    let other = project.entries(USUAL).into_iter().find(|(path, _)| *path != entry).unwrap().0;
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for bad in [vec![], good[..good.len() / 2].to_vec(), flipped, fs::read(other)?] {
        fs::write(&entry, &bad)?;
        project.gives(1, &[]);
        assert!(fs::read(&entry)? != bad);
    }
    // Someone else could have written this one.
    fs::set_permissions(&entry, Permissions::from_mode(0o666))?;
    project.gives(1, &[]);
    assert_eq!(entry.metadata()?.mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn it_can_be_moved_switched_off_or_unwritable() {
    let Some(project) = Project::new() else { return };
    project.gives(1, &[("DEVSESSION_CACHE", "off")]);
    project.gives(1, &[("DEVSESSION_CACHE", "else where")]);
    project.gives(1, &[("XDG_CACHE_HOME", "/proc/read-only")]);
    project.gives(1, &[("DEVSESSION_CACHE", "main.cu")]);
    assert_eq!([USUAL, "off", "else where"].map(|folder| project.entries(folder).len()), [0, 0, 1]);
}

#[test]
fn processes_that_compile_at_once_leave_one_good_entry() {
    let Some(project) = Project::new() else { return };
    let commands: Vec<_> = (0..4).map(|_| project.command()).collect();
    std::thread::scope(|scope| {
        for mut command in commands {
            scope.spawn(move || assert!(run(&mut command).contains("stored 1.")));
        }
    });
    let entries = project.entries(USUAL);
    project.gives(1, &[]);
    assert_eq!((entries.len(), &entries), (1, &project.entries(USUAL)));
}

#[test]
fn the_builder_chooses_the_folder() -> Outcome {
    let folder = tempfile::tempdir()?;
    let session = Session::builder().compile_cache(Some(folder.path().into())).open()?;
    session.compile("__global__ void only_in_this_test() {}")?;
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}
