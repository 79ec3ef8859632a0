/* Tests that Python objects still refer to what they did; see fingerprint.py. It runs with the GIL
 * held, and is given the addresses of the few functions of Python's that it calls. */

typedef __INTPTR_TYPE__ word;
typedef int visit_t(word object, void *cursor);

typedef struct {
    void (*incref)(word object), (*decref)(word object);
    int (*next_item)(word dict, word *position, word *key, word *value);
    word (*new_list)(word length);
    int (*set_item)(word list, word position, word item);
} api_t;

typedef struct { word references, type, length, version; } object_t; /* the last two are a dict's */

/* Without `traverse` it is a dict, and its referents are its keys and values in turn. */
typedef struct {
    word object, type, count, version;
    int (*traverse)(word object, visit_t *visit, void *cursor);
} entry_t;

typedef struct {
    api_t api;
    word has_versions, none, entry_count, result_count;
    entry_t *entries;
    const word *referents, *results;
} fingerprint_t;

typedef struct { const word *next, *end; } cursor_t;

#define PREFETCH_DISTANCE 24

static int differs(word object, void *state) {
    cursor_t *cursor = state;
    return cursor->next == cursor->end || *cursor->next++ != object;
}

static int is_unchanged(const fingerprint_t *print, entry_t *entry, const word *referents) {
    const object_t *object = (const object_t *)entry->object;
    if (object->type != entry->type) return 0;
    cursor_t cursor = {referents, referents + entry->count};
    if (entry->traverse) return !entry->traverse(entry->object, differs, &cursor) && cursor.next == cursor.end;
    if (2 * object->length != entry->count) return 0;
    if (!entry->count || (print->has_versions && object->version == entry->version)) return 1;
    for (word position = 0, key, value; print->api.next_item(entry->object, &position, &key, &value);)
        if (differs(key, &cursor) || differs(value, &cursor)) return 0;
    entry->version = object->version;
    return 1;
}

/* A new list of the results, or None. An object is read only once an earlier one has been seen to
 * refer to it, which shows that it is alive. */
word KERNEL(const fingerprint_t *print) {
    const api_t *api = &print->api;
    const word *referents = print->referents;
    for (word n = 0; n < print->entry_count; referents += print->entries[n++].count) {
        if (n + PREFETCH_DISTANCE < print->entry_count)
            for (int offset = -32; offset <= 32; offset += 64) /* an instance's dict precedes it */
                __builtin_prefetch((char *)print->entries[n + PREFETCH_DISTANCE].object + offset);
        if (!is_unchanged(print, print->entries + n, referents)) return api->incref(print->none), print->none;
    }
    /* They are held first, since making a list may start the cycle collector. */
    for (word n = 0; n < print->result_count; n++) api->incref(print->results[n]);
    const word list = api->new_list(print->result_count);
    for (word n = 0; n < print->result_count; n++) {
        if (list) api->set_item(list, n, print->results[n]);
        else api->decref(print->results[n]);
    }
    return list;
}
