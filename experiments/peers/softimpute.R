# Usage: Rscript softimpute.R FOLDER N_ROWS N_COLS LAMBDA RANK SWEEPS TYPE
# Reads FOLDER/entries.bin, writes the factors beside it, and prints the seconds.
suppressMessages(library(softImpute))
args <- commandArgs(trailingOnly = TRUE)
folder <- args[1]
number <- as.numeric(args[2:6])
type <- strsplit(args[7], "-")[[1]]

path <- file.path(folder, "entries.bin")
entries <- matrix(readBin(path, "double", file.size(path) / 8), ncol = 3)
if (type[2] == "dense") {
  x <- matrix(NA_real_, number[1], number[2])
  x[entries[, 1:2] + 1] <- entries[, 3]
} else {
  x <- Incomplete(entries[, 1] + 1, entries[, 2] + 1, entries[, 3])
}

set.seed(0)
seconds <- system.time(fit <- suppressWarnings(softImpute(
  x, lambda = number[3], rank.max = number[4], maxit = number[5], thresh = 0,
  type = type[1]
)))[["elapsed"]]

writeBin(as.vector(fit$d * t(fit$u)), file.path(folder, "left.bin"))
writeBin(as.vector(t(fit$v)), file.path(folder, "right.bin"))
cat(seconds, "\n")
