<system version="1">
  <cpu numaid="0" affinity="ffffffff" arch="x86_64" vendor="AuthenticAMD" familyid="23" modelid="49">
    <pci busid="0000:10:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:11:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:12:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:13:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:14:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:15:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:16:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
    <pci busid="0000:17:00.0" class="0x030200" vendor="0x10de" link_speed="16 GT/s" link_width="16"/>
  </cpu>
</system>
