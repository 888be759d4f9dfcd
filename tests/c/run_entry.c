/* run_entry NAME DEVICE: calls one entry of a folder, and writes the bytes of its results to standard output.
 * Standard input has a double for each scalar. For each array it has the shape, the number of bytes, and the bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvm_vision.h"

static void* read_bytes(size_t count) {
  void* data = malloc(count + 1);
  if (fread(data, 1, count, stdin) != count) exit(2);
  return data;
}

static void check(tvm_vision_status status) {
  if (status.code == TVM_VISION_OK) return;
  fprintf(stderr, "%s\n", status.message);
  exit(1);
}

int main(int count, char** words) {
  const tvm_vision_entry* entry = tvm_vision_entries();
  tvm_vision_value values[128] = {{0}};
  size_t sizes[128], scratch_bytes;
  if (count != 3) return 2;
  while (strcmp(entry->name, words[1])) ++entry;
  for (int i = 0; i < entry->argument_count + entry->result_count; ++i) {
    if (entry->parameters[i].rank < 0) {
      values[i].number = *(double*)read_bytes(8);
    } else {
      values[i].shape = read_bytes(8 * entry->parameters[i].rank);
      sizes[i] = *(int64_t*)read_bytes(8);
      values[i].data = read_bytes(sizes[i]);
    }
  }
  check(entry->scratch_bytes(atoi(words[2]), values, &scratch_bytes));
  check(entry->run(atoi(words[2]), values, memset(malloc(scratch_bytes), 0xA5, scratch_bytes), scratch_bytes, NULL));
  for (int i = entry->argument_count; i < entry->argument_count + entry->result_count; ++i)
    fwrite(values[i].data, 1, sizes[i], stdout);
  return 0;
}
