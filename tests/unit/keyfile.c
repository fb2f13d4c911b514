#include "net/keyfile.h"
#include "tests/support/support.h"

#define SECRET "000102030405060708090a0b0c0d0e0f101112131415161718191A1B1C1D1E1F"

TestSuite(keyfile, .timeout = 20);

Test(keyfile, spellings_give_the_same_keys)
{
    static const char *const texts[] = {
        "ops " SECRET " write v-*\nnode? certificate read *\n",
        "\xef\xbb\xbfops " SECRET " write v-*\r\n\xef\xbb\xbfnode? certificate read *",
        "# all\n\n \t ops\t" SECRET "  write v-*  # why\n  \r\nnode? certificate read * \r",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        keyfile keys;
        fault err;
        cr_assert_eq(keyfile_read(&keys, scratch_write("keys", texts[i]), &err), GKV_OK);
        cr_assert(keys.count == 2 && keys.secret_count == 1);
        const key_entry *ops = keyfile_find_key(&keys, "ops", 3);
        cr_assert_eq(ops->rights.role, GRANT_WRITE);
        cr_assert_str_eq(ops->rights.jobs, "v-*");
        for (int byte = 0; byte < KEY_SECRET_BYTES; byte++)
            cr_assert_eq(ops->secret[byte], byte);
        cr_assert_eq(keyfile_find_certificate(&keys, "node7")->rights.role, GRANT_READ);

        /* A certificate's line has an all-zero secret, which must never serve as a key. */
        cr_assert_null(keyfile_find_key(&keys, "node?", 5));
        cr_assert_null(keyfile_find_key(&keys, "op", 2));
        cr_assert_null(keyfile_find_certificate(&keys, "ops"));
        keyfile_fini(&keys);
    }
}

Test(keyfile, errors_name_the_line_and_never_the_secret)
{
    static const char *const cases[][2] = {
        {"\r\nops " SECRET " admin\r\n", "line 2: expected 4 words"},
        {SECRET, "line 1: expected 4 words"},
        {SECRET " ops admin *", "line 1: the second word must be a secret"},
        {"ops " SECRET "0 admin *", "64 hexadecimal digits"},
        {"ops " SECRET " " SECRET " *", "must be read, write or admin"},
        {"\xff " SECRET " read *", "must be UTF-8"},
        {"a " SECRET " read *\n#\na " SECRET " read *", "line 3: line 1 has the same name"},
        {"# nothing\n", "holds no key"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        keyfile keys;
        fault err;
        cr_assert_eq(keyfile_read(&keys, scratch_write("keys", cases[i][0]), &err), GKV_E_INVALID);
        CHECK_CONTAINS(err.message, cases[i][1]);
        cr_assert_null(strstr(err.message, "0405060708"));
    }
}
