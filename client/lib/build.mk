LIB_OBJECTS := $(call objects,$(wildcard client/lib/*.c client/lib/*/*.c))
SONAME := libgradkv.so.0
OBJCOPY ?= objcopy

# The library with its internal names still visible, for the CLI and the tests.
LIB_INTERNAL := $(BUILD)/obj/liblib.a
$(LIB_INTERNAL): $(LIB_OBJECTS)
	rm -f $@ && $(AR) rcs $@ $^

all: $(BUILD)/lib/libgradkv.so $(BUILD)/lib/libgradkv.a $(BUILD)/lib/pkgconfig/gradkv.pc

$(BUILD)/lib/$(SONAME): $(LIB_OBJECTS) $(COMMON) client/lib/gradkv.map
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(SONAME),--version-script,client/lib/gradkv.map -o $@ \
		$(LIB_OBJECTS) $(COMMON) $(CORE_LIBS)

$(BUILD)/lib/libgradkv.so: $(BUILD)/lib/$(SONAME)
	ln -sf $(SONAME) $@

# One object in which only gkv_* is global, so that internal names cannot clash with a program's.
$(BUILD)/lib/libgradkv.a: $(LIB_OBJECTS) $(COMMON)
	@mkdir -p $(@D)
	$(CC) -r -nostdlib -o $(BUILD)/obj/gradkv.o $^
	$(OBJCOPY) --wildcard --keep-global-symbol='gkv_*' $(BUILD)/obj/gradkv.o
	rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/gradkv.o

# $(call pkg_config,INCLUDEDIR,LIBDIR) prints gradkv.pc.
pkg_config = sed -e 's|@INCLUDEDIR@|$(1)|; s|@LIBDIR@|$(2)|; s|@VERSION@|$(VERSION)|' \
	client/lib/gradkv.pc.in

$(BUILD)/lib/pkgconfig/gradkv.pc: client/lib/gradkv.pc.in include/gradkv.h
	@mkdir -p $(@D)
	$(call pkg_config,$(abspath include),$(abspath $(BUILD)/lib)) > $@
