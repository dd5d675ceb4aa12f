//! The SQLite file: MindSpeed's table, and two of ours beside it.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use profile_agent_core::device::DeviceKind;
use profile_agent_core::io::DATA_MODE;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use serde::Serialize;

use crate::calls::Profile;
use crate::files::find_profiles;
use crate::load::read;
use crate::predictor::Predictor;
use crate::record::{Environment, Record, UNKNOWN};
use crate::store::{SCHEMA_VERSION, StoredEnvironment, Totals, store};

/// How long one writer waits for the others.
const PATIENCE: Duration = Duration::from_secs(120);

/// What one file added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Imported {
    pub path: PathBuf,
    /// The database had these measurements, and is unchanged.
    pub already_imported: bool,
    pub calls: u64,
    /// Distinct operators among the calls.
    pub operators: u64,
    pub new_operators: u64,
    pub collectives_left_out: u64,
}

pub struct Database {
    path: PathBuf,
    connection: Connection,
}

impl Database {
    /// Opens a database, ours or MindSpeed's, and creates it where there is none.
    pub fn create(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot create {}", path.display());
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).with_context(cannot)?;
        }
        // Closing any descriptor of a file drops the process's locks on it, so an existing one is left alone.
        if path.symlink_metadata().is_err() {
            fs::OpenOptions::new()
                .append(true)
                .create(true)
                .mode(DATA_MODE)
                .open(path)
                .with_context(cannot)?;
        }
        Self::open(path)
    }

    /// Opens a database that exists. Nothing in it changes until something is imported.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        ensure!(!path.is_symlink(), "{name} is a symbolic link: name the database itself");
        ensure!(path.exists(), "{name}: there is no such database; `profile-agent ops import` creates one");
        ensure!(path.is_file(), "{name} is not a file: name one, such as operator_history.db");
        // Writable where allowed, so that SQLite can undo what a killed import left. The absolute path
        // keeps names such as `:memory:` from meaning something else.
        let connection =
            Connection::open_with_flags(std::path::absolute(path)?, OpenFlags::SQLITE_OPEN_READ_WRITE)
                .and_then(|connection| connection.busy_timeout(PATIENCE).map(|()| connection))
                .map_err(|error| explain(path, error))?;
        let (version, tables, has_history): (u32, u32, bool) = connection
            .query_row(
                "SELECT (SELECT user_version FROM pragma_user_version), count(*), total(name = 'operator_history') > 0
                 FROM sqlite_master WHERE type = 'table'",
                [],
                |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
            )
            .map_err(|error| explain(path, error))?;
        ensure!(
            tables == 0 || has_history,
            "{name} is another program's database: it has no table operator_history"
        );
        ensure!(
            version <= SCHEMA_VERSION,
            "{name} has schema {version}, and this program knows {SCHEMA_VERSION}: upgrade profile-agent"
        );
        Ok(Self { path: path.to_owned(), connection })
    }

    /// Imports a file, or every `kernel_details.csv` and PyTorch trace under a folder, which may have
    /// none. A bad file is an error; those before it stay imported.
    pub fn import_path(&mut self, path: &Path, environment: &Environment) -> Result<Vec<Imported>> {
        let import = |path: PathBuf| {
            Ok(Imported { path: path.clone(), ..self.import(&Profile::read(&path)?, environment)? })
        };
        find_profiles(path)?.into_iter().map(import).collect()
    }

    /// Adds all of a profile's calls, or none. The same measurements a second time change nothing.
    pub fn import(&mut self, profile: &Profile, environment: &Environment) -> Result<Imported> {
        let mut imported = Imported::default();
        let mut totals = Totals::new();
        for (operator, &(calls, total_ns)) in &profile.totals {
            if operator.is_communication() {
                imported.collectives_left_out += u64::from(calls);
            } else {
                totals.insert(operator, (calls, total_ns));
                imported.calls += u64::from(calls);
            }
        }
        imported.operators = totals.len() as u64;
        let stored = StoredEnvironment {
            device: environment.device.as_deref().unwrap_or(&profile.device),
            cann: environment.cann.as_deref().unwrap_or(UNKNOWN),
            driver: environment.driver.as_deref().unwrap_or(UNKNOWN),
            jit: environment.jit.unwrap_or(false),
        };
        let added =
            store(&mut self.connection, &totals, &stored).map_err(|error| explain(&self.path, error))?;
        Ok(Imported { already_imported: added.is_none(), new_operators: added.unwrap_or(0), ..imported })
    }

    /// Every record, oldest first. A row without a readable shape and time is left out.
    pub fn records(&self) -> Result<Vec<Record>> {
        read(&self.connection).map_err(|error| explain(&self.path, error))
    }

    /// See [`Predictor::new`].
    pub fn predictor(&self, wanted: &Environment, processor: Option<DeviceKind>) -> Result<Predictor> {
        Ok(Predictor::new(self.records()?, wanted, processor))
    }
}

fn explain(path: &Path, error: rusqlite::Error) -> anyhow::Error {
    let advice = match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => ": give --db an SQLite file, or a new name",
        Some(ErrorCode::DatabaseBusy) => ": another program has held it for two minutes; try again",
        _ => "",
    };
    anyhow!("{}: {error}{advice}", path.display())
}
