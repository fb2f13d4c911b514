# make install, make uninstall, make deb and make wheel.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
SYSCONFDIR ?= $(if $(filter /usr,$(PREFIX)),/etc,$(PREFIX)/etc)
UNITDIR ?= $(PREFIX)/lib/systemd/system

# The manual pages are made from the programs' help, so they cannot fall behind it.
$(BUILD)/man/gradkv.1: $(BUILD)/bin/gradkv deploy/man-page
	@mkdir -p $(@D)
	deploy/man-page $< 1 >$@.$$$$ && mv $@.$$$$ $@

$(BUILD)/man/gradkvd.8: $(BUILD)/bin/gradkvd deploy/man-page deploy/gradkvd.conf
	@mkdir -p $(@D)
	deploy/man-page $< 8 >$@.$$$$ && mv $@.$$$$ $@

# The instance template is the same unit, with a configuration and a state directory per instance.
UNIT = sed -e 's|/usr/bin/gradkvd|$(BINDIR)/gradkvd|; s|/etc/gradkv|$(SYSCONFDIR)/gradkv|'
TEMPLATE = $(UNIT) -e 's|gradkvd\.conf|%i.conf|; s|^Description=.*|& (%i)|' \
	-e 's|^StateDirectory=.*|&-%i|; s|^LoadCredential=gradkv|&-%i|'

# $(call put,PATH) writes standard input to a file below DESTDIR.
put = install -D -m 644 /dev/stdin "$(DESTDIR)$(1)"

ON_THIS_SYSTEM = $(if $(DESTDIR),,$(filter /usr%,$(LIBDIR)))

.PHONY: install uninstall deb wheel
install: $(BUILD)/bin/gradkvd $(BUILD)/bin/gradkv $(BUILD)/lib/libgradkv.so \
		$(BUILD)/lib/libgradkv.a $(BUILD)/man/gradkv.1 $(BUILD)/man/gradkvd.8
	install -D -t "$(DESTDIR)$(BINDIR)" $(BUILD)/bin/gradkvd $(BUILD)/bin/gradkv
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(BUILD)/lib/$(SONAME) $(BUILD)/lib/libgradkv.a
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libgradkv.so"
	$(call pkg_config,$(INCLUDEDIR),$(LIBDIR)) | $(call put,$(LIBDIR)/pkgconfig/gradkv.pc)
	$(call put,$(INCLUDEDIR)/gradkv.h) <include/gradkv.h
	$(call put,$(DATADIR)/man/man1/gradkv.1) <$(BUILD)/man/gradkv.1
	$(call put,$(DATADIR)/man/man8/gradkvd.8) <$(BUILD)/man/gradkvd.8
	$(call put,$(DATADIR)/bash-completion/completions/gradkv) <deploy/completion.bash
	ln -sf gradkv "$(DESTDIR)$(DATADIR)/bash-completion/completions/gradkvd"
	$(foreach page,$(wildcard README.md docs/*.md docs/*/*.md docs/*.svg docs/*/*.png), \
		$(call put,$(DATADIR)/doc/gradkv/$(page)) <$(page) &&) true
	install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/gradkv/examples" deploy/slurm/* \
		deploy/kubernetes/* $(wildcard client/examples/*.[ch])
	$(call put,$(DATADIR)/gradkv/alerts.yml) <deploy/prometheus/alerts.yml
	$(UNIT) deploy/systemd/gradkvd.service | $(call put,$(UNITDIR)/gradkvd.service)
	$(TEMPLATE) deploy/systemd/gradkvd.service | $(call put,$(UNITDIR)/gradkvd@.service)
	test -e "$(DESTDIR)$(SYSCONFDIR)/gradkv/gradkvd.conf" || \
		$(call put,$(SYSCONFDIR)/gradkv/gradkvd.conf) <deploy/gradkvd.conf
	$(if $(ON_THIS_SYSTEM),-ldconfig)
	$(if $(ON_THIS_SYSTEM),-sh deploy/debian/postinst configure)

# Leaves the configuration.
uninstall:
	rm -f "$(DESTDIR)$(BINDIR)"/gradkv "$(DESTDIR)$(BINDIR)"/gradkvd \
		"$(DESTDIR)$(LIBDIR)"/libgradkv.* "$(DESTDIR)$(LIBDIR)"/pkgconfig/gradkv.pc \
		"$(DESTDIR)$(INCLUDEDIR)"/gradkv.h "$(DESTDIR)$(DATADIR)"/man/man1/gradkv.1 \
		"$(DESTDIR)$(DATADIR)"/man/man8/gradkvd.8 \
		"$(DESTDIR)$(DATADIR)"/bash-completion/completions/gradkv \
		"$(DESTDIR)$(DATADIR)"/bash-completion/completions/gradkvd \
		"$(DESTDIR)$(UNITDIR)"/gradkvd.service "$(DESTDIR)$(UNITDIR)"/gradkvd@.service
	rm -rf "$(DESTDIR)$(DATADIR)/doc/gradkv" "$(DESTDIR)$(DATADIR)/gradkv"

# The package is compiled apart, with all of Debian's hardening.
DEB_BUILD ?= $(BUILD)/hardened
DEB_ROOT := $(abspath $(BUILD))/deb/debian/gradkv
DEB_FLAGS = $(foreach flags,CFLAGS CPPFLAGS LDFLAGS, \
	$(flags)="$$(DEB_BUILD_MAINT_OPTIONS=hardening=+all dpkg-buildflags --get $(flags))")
deb:
	deploy/install-deps build deb
	rm -rf $(BUILD)/deb
	$(MAKE) $(PARALLEL) install BUILD=$(DEB_BUILD) $(DEB_FLAGS) DESTDIR=$(DEB_ROOT) PREFIX=/usr \
		UNITDIR=/lib/systemd/system LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH)
	deploy/debian/pack $(BUILD)/deb $(VERSION) $(BUILD)

# The wheel is compiled against glibc 2.28, with conda-forge's compiler and libraries. That lacks
# inih, and Debian's needs nothing of a newer glibc.
WHEEL_BUILD := $(BUILD)/wheel
WHEEL_ENV = $(shell deploy/install-deps --where)/wheel
WHEEL_TOOL = $(WHEEL_ENV)/bin/$(shell uname -m)-conda-linux-gnu-
WHEEL_VARIABLES = BUILD=$(WHEEL_BUILD) CC=$(WHEEL_TOOL)gcc AR=$(WHEEL_TOOL)ar \
	OBJCOPY=$(WHEEL_TOOL)objcopy PYTHON=$(WHEEL_ENV)/bin/python SANITIZE= WERROR= CFLAGS=-O2 \
	CPPFLAGS='-I$(WHEEL_ENV)/include -I$(WHEEL_BUILD)/inih' \
	LDFLAGS='-s -L$(WHEEL_ENV)/lib -L$(WHEEL_BUILD)/inih -Wl,-rpath-link,$(WHEEL_ENV)/lib'

wheel:
	deploy/install-deps wheel
	mkdir -p $(WHEEL_BUILD)/inih
	ln -sf $$(dpkg -L libinih-dev libinih1 | grep -E '/(ini\.h|libinih\.so.*)$$') $(WHEEL_BUILD)/inih
	$(MAKE) $(PARALLEL) $(WHEEL_VARIABLES) python
	$(WHEEL_ENV)/bin/python deploy/wheel/pack.py $(WHEEL_BUILD) $(VERSION) $(BUILD)
