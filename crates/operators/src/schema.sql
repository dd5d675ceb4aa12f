-- MindSpeed's table, as its SQLAlchemy model creates it.
CREATE TABLE IF NOT EXISTS operator_history (
    id INTEGER NOT NULL,
    types VARCHAR,
    accelerator_core VARCHAR,
    input_shape VARCHAR,
    output_shape VARCHAR,
    duration FLOAT,
    device VARCHAR,
    jit INTEGER,
    cann VARCHAR,
    driver VARCHAR,
    dtype VARCHAR,
    reverse1 VARCHAR,
    PRIMARY KEY (id),
    CONSTRAINT unique_operator UNIQUE
        (types, accelerator_core, input_shape, output_shape, device, jit, cann, driver, dtype)
);

-- What a row of it is the mean of, by the data type of each tensor.
CREATE TABLE IF NOT EXISTS profile_agent_samples (
    operator INTEGER NOT NULL,
    input_types TEXT NOT NULL,
    output_types TEXT NOT NULL,
    samples INTEGER NOT NULL,
    total_us REAL NOT NULL,
    last_import INTEGER NOT NULL,
    PRIMARY KEY (operator, input_types, output_types)
);

-- SQLite gives a deleted row's id to the next one.
CREATE TRIGGER IF NOT EXISTS profile_agent_forget AFTER DELETE ON operator_history BEGIN
    DELETE FROM profile_agent_samples WHERE operator = old.id;
END;

CREATE TABLE IF NOT EXISTS profile_agent_imports (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE
);
